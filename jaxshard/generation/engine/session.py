"""The engine's memory and schedule under one version of the weights."""

from jaxshard.core.edits import Snapshot
from jaxshard.generation.engine import programs
from jaxshard.generation.engine.cache import choose_geometry
from jaxshard.generation.engine.requests import Request
from jaxshard.generation.engine.runner import Result, Runner
from jaxshard.generation.engine.scheduler import Geometry, Pool, Scheduler
from jaxshard.generation.engine.weights import Serving
from jaxshard.generation.errors import outruns_positions
from jaxshard.generation.requests import language_model_of
from jaxshard.models.base import PretrainedModel

_PROMPT_CALLS = 4  # a step reads at most this many of the largest call's pages


class Session:
    """It takes no memory on the devices until `start`, and gives all back at `close`."""

    def __init__(self, model: PretrainedModel, cache_tokens: int | None) -> None:
        self._model, self._cache_tokens = model, cache_tokens
        self._snapshot: Snapshot | None = Snapshot(model)
        self._serving = Serving(language_model_of(model))
        self.spec = self._serving.spec
        self.geometry = choose_geometry(self.spec, cache_tokens)
        self.scheduler = Scheduler(self.geometry)
        self.runner: Runner | None = None
        self._has_read = False

    def is_of(self, model: PretrainedModel) -> bool:
        return model is self._model and self._snapshot is not None and self._snapshot.is_current()

    def start(self, lengths: list[int]) -> None:
        """Sizes the cache by what is free now. `lengths` are all its requests', if known."""
        served = self._serving.served()
        pages = sorted(map(self.geometry.pages, lengths), reverse=True)
        self.geometry = choose_geometry(self.spec, self._cache_tokens, sum(pages) or None)
        self.runner, used = Runner(served, self.geometry), self.geometry
        if pages:  # pages that are never touched take none of a CPU's memory
            enough = 2 * sum(pages[: used.rows]) + used.rows
            used = used._replace(pools=tuple(Pool(w, min(n, enough)) for w, n in used.pools))
        self.scheduler = Scheduler(used)

    def close(self) -> None:
        """Lets go of every array, even if a traceback still holds this object."""
        if self.runner is not None:
            self.runner.close()
        self._snapshot = self.runner = None
        self._serving.given.clear()

    def run_next(self, steps: int) -> list[Result]:
        """Prompts come first, since decoding is cheaper for each row when there are more rows."""
        scheduler, runner = self.scheduler, self.runner
        assert runner is not None
        plan = scheduler.plan_prompts(_PROMPT_CALLS * runner.prompt_pages[-1])
        if not any(plan):
            rows, steps = scheduler.plan_tokens(min(steps, programs.MOST_STEPS))
            return runner.decode(rows, steps, bool(scheduler.waiting)) if any(rows) else []
        if not self._has_read:
            running = [sequence for shard in scheduler.shards for sequence in shard.running]
            waiting = [each for each in scheduler.waiting if each.wave == running[0].wave]
            runner.compile_ahead(running, waiting)
        results, self._has_read = runner.read_prompts(plan), True
        for chunks in filter(None, plan):
            if (last := chunks[-1]).stop < len(last.sequence.tokens):
                scheduler.advance(last.sequence)
        return results

    def refusal(self, request: Request) -> ValueError | None:
        """Why a request could never run, if it could not."""
        prompt, geometry = request.prompt_length, self.geometry
        new_tokens = request.max_length - prompt
        if error := outruns_positions(prompt, new_tokens, self.spec.positions):
            return error
        return (
            None if geometry.fits(request.max_length) else _too_long(prompt, new_tokens, geometry)
        )


def _too_long(prompt: int, new_tokens: int, geometry: Geometry) -> ValueError:
    room = max(pool.pages for pool in geometry.pools) * geometry.page_size
    where = f"each of its {geometry.shards} shards" if geometry.shards > 1 else "it"
    return ValueError(
        f"A prompt of {prompt} tokens and {new_tokens} new ones can never fit the cache: {where} "
        f"holds {room}. Raise cache_tokens, or ask for fewer tokens."
    )
