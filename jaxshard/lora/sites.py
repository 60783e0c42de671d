"""The places for adapters, under the names that transformers has for those modules."""

import dataclasses
import re
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from flax import nnx

from jaxshard.core.param_spec import ParamSpec, name_of, spec_of, without_numbers
from jaxshard.core.trees import dotted
from jaxshard.layers.embedding import Embedding, VocabParallelEmbedding
from jaxshard.layers.experts import EXPERT_PARTS, Router
from jaxshard.layers.linear import Projection
from jaxshard.models.language_head import LanguageHead

CLASSIFIER_HEADS = ("score", "classifier")
# transformers reads the weights of these modules and never calls them.
_PASSED_OVER = ("in_proj_weight", "head.attention.out_proj", "shared")
# Beside the vocabulary, the tables in which transformers looks ids up.
_LOOKED_UP = ("wpe", "position_embedding", "position_embeddings", "embeddings.word_embeddings")


class Site(NamedTuple):
    """A linear layer, experts' kernels, an embedding's look-up, or a language model's head."""

    layer: Any
    name: str  # of the module
    kernel: ParamSpec  # as `[inputs, outputs]`, under the module's name
    padded: tuple[int, ...] | None = None
    owner: Any = None  # the language model, if this is its head

    @property
    def looks_up(self) -> bool:
        return self.owner is None and isinstance(self.layer, Embedding)

    @property
    def experts(self) -> int:
        """How many matrices it has, if it has one for each expert."""
        return self.kernel.shape[0] if len(self.kernel.shape) == 3 else 0

    @property
    def is_parameter(self) -> bool:
        """Whether PEFT adapts it through `target_parameters`."""
        return isinstance(self.layer, Projection) and not self.layer.is_module_in_torch

    @property
    def peft_name(self) -> str:
        """What PEFT's targets and patterns are matched with."""
        return self.name + ".weight" * (self.is_parameter and not self.experts)

    @property
    def names(self) -> list[str]:
        """What `targets` may call it. Fused experts also go by their parts' names."""
        module, _, leaf = self.name.rpartition(".")
        parts = EXPERT_PARTS.get(leaf, ()) if self.experts else ()
        return [self.name, self.peft_name, *(f"{module}.{part}" for part in parts)]

    @property
    def attribute(self) -> str:
        """Where the layer keeps this site's adapter."""
        return "lookup_adapter" if self.looks_up else "adapter"

    @property
    def adapter(self) -> Any:
        return getattr(self.layer, self.attribute)

    @property
    def weight(self) -> nnx.Variable:
        return self.layer.kernel if isinstance(self.layer, Projection) else self.layer.embedding

    @property
    def plain_weight(self) -> nnx.Variable:
        """For reading values, which a quantised weight does not hold."""
        return self.layer.plain_kernel() if isinstance(self.layer, Projection) else self.weight

    @property
    def is_called(self) -> bool:
        """False where an adapter has no effect in PEFT."""
        return not is_named(self.name, _PASSED_OVER)

    @property
    def is_vocabulary(self) -> bool:
        return isinstance(self.layer, VocabParallelEmbedding)


def is_named(name: str, endings: Sequence[str]) -> bool:
    return any(f".{name}".endswith(f".{ending}") for ending in endings)


def sites_of(model: nnx.Module) -> list[Site]:
    sites = []
    for path, module in nnx.iter_modules(model):
        if isinstance(module, Projection):
            site = _site(module, dotted((*path, "kernel")), module.kernel)
            padded = module.kernel.shape[:-2] + site.kernel.shape[-2:]
            sites.append(site._replace(padded=padded))
        elif isinstance(module, Embedding) and spec_of(module.embedding).name:
            site = _site(module, dotted((*path, "embedding")), module.embedding)
            is_input = site.is_vocabulary and not is_named(site.name, ["lm_head"])
            if is_input or is_named(site.name, _LOOKED_UP):
                sites.append(site._replace(padded=module.embedding.shape))
        elif isinstance(module, LanguageHead):
            head, name = module.get_output_embeddings(), module.head_name
            about = spec_of(head.embedding)
            kernel = ParamSpec(about.shape, about.axes, name=name).turned()
            sites.append(Site(head, name, kernel, head.embedding.shape[::-1], module))
    return sites


def _site(layer: Any, path: str, weight: nnx.Variable) -> Site:
    about = spec_of(weight).unpacked()
    name, pattern = (
        each.removesuffix(".weight").removesuffix(".kernel")
        for each in (name_of(path, weight), about.name or without_numbers(path))
    )
    return Site(layer, name, dataclasses.replace(about, name=pattern))


def adapted(model: nnx.Module) -> list[Site]:
    return [site for site in sites_of(model) if site.adapter is not None]


def unquantize(model: nnx.Module, names: Collection[str] | None = None) -> None:
    """Makes ordinary parameters of the named tensors, or of all."""
    for path, module in list(nnx.iter_modules(model)):
        if isinstance(module, Projection) and (
            names is None or name_of(dotted((*path, "kernel")), module.kernel) in names
        ):
            module.unquantize()


def tied_ends(model: nnx.Module) -> list[tuple[Site, Site]]:
    """Each embedding and head that are one table."""
    sites = sites_of(model)
    heads = [site for site in sites if site.owner is not None]
    return [(s, head) for head in heads for s in sites if s.looks_up and s.layer is head.layer]


def targeted(sites: list[Site], targets: str | Sequence[str] | None) -> list[Site]:
    """The sites that `add_lora`'s `targets` name."""
    sites = [site for site in sites if site.is_called]
    if targets is None or targets == "all-linear":
        sites = [s for s in sites if isinstance(s.layer, Projection)]
        return [s for s in sites if s.name not in CLASSIFIER_HEADS and type(s.layer) is not Router]
    patterns = [targets] if isinstance(targets, str) else list(targets)

    def matches(pattern: str, site: Site) -> bool:
        spelt_out = not site.looks_up or site.name.rpartition(".")[2] in pattern
        whole = isinstance(targets, str) and spelt_out
        return any(
            is_named(name, [pattern]) or (whole and re.fullmatch(pattern, name))
            for name in site.names
        )

    for pattern in patterns or [""]:
        if not any(matches(pattern, site) for site in sites):
            endings = sorted({site.name.rpartition(".")[2] for site in sites})
            raise ValueError(
                f"No linear layer is called {pattern!r}, nor an embedding. There are "
                f"{', '.join(endings)}."
            )
    return [site for site in sites if any(matches(pattern, site) for pattern in patterns)]


def by_pattern(patterns: Any, name: str, default: Any) -> Any:
    """The value of the first regular expression that matches the end of a module's name."""
    try:
        found = (v for key, v in (patterns or {}).items() if re.match(rf"(.*\.)?({key})$", name))
        return next(found, default)
    except re.error as error:
        raise ValueError(
            f"A key of rank_pattern or alpha_pattern is no regular expression ({error}). Correct "
            f"it: {list(patterns)}."
        ) from None
