"""Packing the scheduler's plans into arrays of a few fixed shapes, and running them."""

import itertools
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, cast

import jax
import numpy as np
from jaxtyping import Array, PyTree

from jaxshard.core.trees import Static, hide_static, show_static
from jaxshard.generation.engine import programs
from jaxshard.generation.engine.cache import allocate
from jaxshard.generation.engine.programs import Batch, Step
from jaxshard.generation.engine.requests import ROW_DEFAULTS, Request, room_for
from jaxshard.generation.engine.scheduler import Chunk, Geometry, Sequence
from jaxshard.generation.engine.weights import Served
from jaxshard.generation.sampling import Noise
from jaxshard.layers.products import traits
from jaxshard.layers.programs import BoundProgram, compiled_for
from jaxshard.models.language_head import LanguageHead

_TABLE_TOKENS = 2**15  # the least that a page table has room for
_COMPILER_THREADS = 3
_WELL_FILLED = 0.75  # a program runs with at least this share of its pages, if a smaller one can


class Result(NamedTuple):
    """What a call drew for one request, as lists with an entry for each step."""

    request: Request
    tokens: list[int]
    log_probs: list[float]
    sampling_log_probs: list[float]
    status: list[int]


class Runner:
    """Holds the cache's arrays, and runs one model's weights over them."""

    def __init__(self, served: Served, geometry: Geometry) -> None:
        self.served, self.spec, self.geometry = served, served.spec, geometry
        self.traits = traits(self.spec.layout)
        # Devices that share out the weights all see each other's rows, so each brings fewer.
        sharing = geometry.shards // self.spec.layout.size("batch")
        self.prompt_pages = sorted({max(n // sharing, 1) for n in self.traits.prompt_pages})
        self._smallest: dict[Callable[..., PyTree], int] = {  # tokens in a call, on a shard
            programs.decode: self.traits.decode_rows[0],
            programs.read_prompts: self.prompt_pages[0] * geometry.page_size,
        }
        self._cache: list[Array] | None = None  # until the first call
        self._programs: dict[Hashable, BoundProgram] = {}
        self._threads = ThreadPoolExecutor(_COMPILER_THREADS)

    def close(self) -> None:
        """Frees the cache and any cast weights, whatever still refers to this object."""
        for array in self._cache or ():
            array.delete()
        self.served.arrays.clear()
        self._programs.clear()
        self._threads.shutdown(cancel_futures=True)

    def compile_ahead(self, running: list[Sequence], waiting: list[Sequence]) -> None:
        """Starts to compile the decoding programs that these need if none of them stops early."""
        if self.traits.autotunes:  # which would time kernels on a busy device
            return
        shards, running = self.geometry.shards, sorted(running, key=_calls_left, reverse=True)
        calls = sorted(map(_calls_left, running + waiting), reverse=True)[::shards]
        for size in sizes_needed(calls[: self.geometry.rows], self.traits.decode_rows):
            chunks = [Chunk(s, len(s.tokens) - 1, len(s.tokens)) for s in running[:size]]
            rows = _padded([chunks], size * shards)
            program, inputs = self._prepare(programs.decode, rows, 1, np.int32(1), np.False_)
            program.compile_ahead(self._threads, self._cache, *inputs)

    def read_prompts(self, plan: list[list[Chunk]]) -> list[Result]:
        """Reads each shard's chunks in order. A prompt's last chunk gives its first new token."""
        calls = [
            (rows, self._run(programs.read_prompts, rows, length))
            for rows, length in self._prompt_calls(plan)
        ]
        return [result for rows, step in calls for result in _results(rows, step)]

    def decode(self, plan: list[list[Sequence]], steps: int, has_queue: bool) -> list[Result]:
        size = next(size for size in self.traits.decode_rows if size >= max(map(len, plan)))
        by_length = (sorted(own, key=lambda sequence: -sequence.computed) for own in plan)
        chunks = [[Chunk(s, s.computed, s.computed + 1) for s in own] for own in by_length]
        rows = _padded(chunks, size)
        step = self._run(programs.decode, rows, 1, np.int32(steps), np.bool(has_queue))
        return _results(rows, step)

    def _prompt_calls(self, plan: list[list[Chunk]]) -> Iterator[tuple[list[Chunk | None], int]]:
        """The rows of each call, and their length.

        A row is a page of any prompt. A recurrent layer must see a prompt's pages in turn, so for
        a model with one, each shard has one row of several pages.
        """
        sizes, page_size = self.prompt_pages, self.geometry.page_size
        while any(plan):
            ready = plan
            if self.spec.has_row_states:
                ready = [[c for c in own if c.sequence is own[0].sequence] for own in plan]
            most = max(map(len, ready))
            size = max((size for size in sizes if _WELL_FILLED * size <= most), default=sizes[0])
            taken = [own[:size] for own in ready]
            plan = [own[len(part) :] for own, part in zip(plan, taken, strict=True)]
            if self.spec.has_row_states:
                joined = [[own[0]._replace(stop=own[-1].stop)] if own else [] for own in taken]
                yield _padded(joined, 1), size * page_size
            else:
                yield _padded(taken, size), page_size

    def _run(
        self, function: Callable[..., PyTree], rows: list[Chunk | None], length: int, *more: PyTree
    ) -> Step:
        program, inputs = self._prepare(function, rows, length, *more)
        self._cache, step = program(self._cache, *inputs)
        return step

    def _prepare(
        self, function: Callable[..., PyTree], rows: list[Chunk | None], length: int, *more: PyTree
    ) -> tuple[BoundProgram, tuple[PyTree, ...]]:
        """The program for these rows, and its arguments after the cache, which now exists."""
        batch = pack_rows(rows, length, self.geometry, self.spec.vocab_size)
        is_smallest = batch.tokens.size == self._smallest[function] * self.geometry.shards
        # Sampling is half of a small model's compile time, which a first greedy call is spared.
        if is_smallest and not batch.samples.any():
            batch = batch._replace(noise=None)
        inputs = hide_static((batch, *more))
        leaves, structure = jax.tree.flatten(inputs)
        key = (function, structure, *(leaf.shape for leaf in leaves))
        if key not in self._programs:
            static = Static((function, self.spec, self.geometry, key))
            self._programs[key] = compiled_for(engine_step, *self.served[:2], static)
        if self._cache is None:
            self._cache = allocate(self.spec, self.geometry)
        return self._programs[key], inputs


def sizes_needed(calls: list[int], sizes: tuple[int, ...]) -> list[int]:
    """The sizes, in the order of use, that decode rows which end after so many calls each."""
    running = {sum(count >= last for count in calls) for last in set(calls) - {0}}
    return sorted({next(size for size in sizes if size >= rows) for rows in running}, reverse=True)


def _calls_left(sequence: Sequence) -> int:
    """The most calls that it decodes in. Reading its prompt gives the first new token."""
    return -(-(sequence.max_length - len(sequence.tokens) - 1) // programs.MOST_STEPS)


def engine_step(
    weights: list[Array], rebuild: Callable[..., LanguageHead], static: Static, *inputs: PyTree
) -> tuple[list[Array], Step]:
    function, spec, *_ = static.value
    return function(rebuild(weights), spec, *show_static(inputs))


def pack_rows(rows: list[Chunk | None], length: int, geometry: Geometry, vocab_size: int) -> Batch:
    """The arrays for some rows, of which None is idle."""
    count = len(rows)
    busy = [(n, cast(Request, row.sequence), row) for n, row in enumerate(rows) if row]
    rules, longest = busy[0][1].wave, max(len(request.tokens) for _, request, _ in busy)
    longest += programs.MOST_STEPS
    entries = geometry.pages(room_for(longest, _TABLE_TOKENS))
    tables = tuple(np.full((count, entries), -1, np.int32) for _ in geometry.pools)
    tokens = np.full((count, length), -1, np.int32)
    starts, slots, done, limits = (np.full(count, n, np.int32) for n in (-1, geometry.rows, 0, 0))
    numbers, samples = np.full((count, 1), ROW_DEFAULTS), np.zeros(count, bool)
    noise = Noise(np.zeros((count, 2), np.uint32), np.zeros(count, np.uint32))
    penalizes = any(request.numbers["repetition_penalty"] != 1 for _, request, _ in busy)
    history = None
    if penalizes or rules.stop_strings or rules.processors.bans or rules.processors.custom:
        history = np.full((count, room_for(longest)), vocab_size, "i4")
    for n, request, (_, start, stop) in busy:
        tokens[n, : stop - start] = request.tokens[start:stop]
        starts[n], slots[n], done[n] = start, request.slot, request.done
        limits[n] = request.max_length - request.prompt_length
        used = request.filled if length == 1 else geometry.pages(stop)
        for table, own in zip(tables, request.tables, strict=True):
            table[n, :used] = own[:used]
        if stop == len(request.tokens):  # the others draw nothing that is kept
            numbers[n] = request.numbers
            if request.noise is not None:
                samples[n], (noise.key[n], noise.row[n]) = True, request.noise
            if history is not None:
                history[n, -stop:] = request.tokens
    by_row: dict[str, PyTree] = {
        name: np.ascontiguousarray(numbers[name]) for name in numbers.dtype.names or ()
    }
    processors = rules.processors._replace(**by_row)
    if not penalizes:
        processors = processors._replace(repetition_penalty=None)
    sampling = (samples, noise, processors, rules.stop_strings, history)
    return Batch(tokens, starts, tables, slots, done, limits, *sampling)  # type: ignore[arg-type]


def _padded(plan: list[list[Chunk]], size: int) -> list[Chunk | None]:
    return [row for own in plan for row in itertools.chain(own, [None] * (size - len(own)))]


def _results(rows: list[Chunk | None], step: Step) -> list[Result]:
    """For the rows that reach the end of their sequence, the steps at which they were not idle."""
    arrays = jax.tree.map(lambda array: np.atleast_2d(array).T, jax.device_get(step))
    counts = (arrays.status != programs.IDLE).sum(1).tolist()
    by_row = zip(rows, counts, *(array.tolist() for array in arrays), strict=True)
    return [
        Result(cast(Request, row.sequence), *(values[:count] for values in fields))
        for row, count, *fields in by_row
        if row and row.stop == len(row.sequence.tokens)
    ]
