"""Where adapters can attach, and which of those places a user's `targets` name.

Names are those of transformers' modules, as in PEFT.
"""

import dataclasses
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, TypeVar

from flax import nnx

from jaxshard.core.param_spec import ParamSpec, name_of, spec_of, without_numbers
from jaxshard.core.trees import dotted
from jaxshard.layers.embedding import Embedding, VocabParallelEmbedding
from jaxshard.layers.experts import EXPERT_PARTS, Router
from jaxshard.layers.linear import Projection
from jaxshard.lora.layers import Adapter
from jaxshard.lora.peft.names import is_named
from jaxshard.models.language_head import LanguageHead

T = TypeVar("T")

CLASSIFIER_HEADS = ("score", "classifier")
# transformers reads the weights of these modules and never calls them.
_NEVER_CALLED = ("in_proj_weight", "head.attention.out_proj", "shared")
# Besides the vocabulary, the tables in which transformers looks ids up.
_LOOKED_UP = ("wpe", "position_embedding", "position_embeddings", "embeddings.word_embeddings")


@dataclasses.dataclass(frozen=True, eq=False)
class Site:
    """A linear layer, a projection of experts, an embedding's look-up, or a language model's head.

    A tied table is two sites with one layer.
    """

    layer: Any  # a `Projection` or an `Embedding`; the properties below tell which
    name: str  # of the module
    kernel: ParamSpec  # as `[..., inputs, outputs]`, under the module's name
    padded: tuple[int, ...]  # the kernel's shape in memory
    head_of: LanguageHead | None = None

    @property
    def is_head(self) -> bool:
        """A head's weight is a table, `[outputs, inputs]`: the transpose of `kernel`."""
        return self.head_of is not None

    @property
    def looks_up(self) -> bool:
        return not self.is_head and isinstance(self.layer, Embedding)

    @property
    def is_vocabulary(self) -> bool:
        return isinstance(self.layer, VocabParallelEmbedding)

    @property
    def experts(self) -> int:
        """The number of experts, or 0 for any other site."""
        return self.kernel.shape[0] if len(self.kernel.shape) == 3 else 0

    @property
    def is_parameter(self) -> bool:
        """Whether PyTorch has a bare parameter here, which PEFT adapts by `target_parameters`."""
        return isinstance(self.layer, Projection) and not self.layer.is_module_in_torch

    @property
    def is_called(self) -> bool:
        """False where transformers never calls the module, so that PEFT's adapter has no effect."""
        return not is_named(self.name, _NEVER_CALLED)

    @property
    def weight_name(self) -> str:
        return f"{self.name}.weight"

    @property
    def peft_name(self) -> str:
        """The name that PEFT matches its targets and patterns with."""
        return self.weight_name if self.is_parameter and not self.experts else self.name

    @property
    def names(self) -> list[str]:
        """Every name that `targets` may use. Fused experts also go by their parts' names."""
        module, _, leaf = self.name.rpartition(".")
        parts = EXPERT_PARTS.get(leaf, ()) if self.experts else ()
        return [self.name, self.peft_name, *(f"{module}.{part}" for part in parts)]

    @property
    def adapter(self) -> Adapter | None:
        return self.layer.lookup_adapter if self.looks_up else self.layer.adapter

    def set_adapter(self, adapter: Adapter | None) -> None:
        setattr(self.layer, "lookup_adapter" if self.looks_up else "adapter", nnx.data(adapter))

    @property
    def weight(self) -> nnx.Variable:
        return self.layer.kernel if isinstance(self.layer, Projection) else self.layer.embedding

    def plain_weight(self) -> nnx.Variable:
        """The weight or, if that is quantized, a new parameter with its values."""
        return self.layer.plain_kernel() if isinstance(self.layer, Projection) else self.weight


def sites_of(model: nnx.Module) -> list[Site]:
    """Every site of the model, whether it has an adapter or not."""
    sites = []
    for path, module in nnx.iter_modules(model):
        if isinstance(module, Projection):
            name, spec = _describe(dotted((*path, "kernel")), module.kernel)
            sites.append(Site(module, name, spec, module.kernel.shape[:-2] + spec.shape[-2:]))
        elif isinstance(module, Embedding) and spec_of(module.embedding).name:
            name, spec = _describe(dotted((*path, "embedding")), module.embedding)
            site = Site(module, name, spec, module.embedding.shape)
            if is_named(name, _LOOKED_UP) or (
                site.is_vocabulary and not is_named(name, ["lm_head"])
            ):
                sites.append(site)
        elif isinstance(module, LanguageHead):
            head, name = module.get_output_embeddings(), module.head_name
            spec = spec_of(head.embedding)
            kernel = ParamSpec(spec.shape, spec.axes, name=name).turned()
            sites.append(Site(head, name, kernel, head.embedding.shape[::-1], module))
    return sites


def _describe(path: str, weight: nnx.Variable) -> tuple[str, ParamSpec]:
    """The name of a weight's module, and the weight's spec under that module's name."""
    spec = spec_of(weight).unpacked()
    name, template = (
        tensor.removesuffix(".weight").removesuffix(".kernel")
        for tensor in (name_of(path, weight), spec.name or without_numbers(path))
    )
    return name, dataclasses.replace(spec, name=template)


def adapted(model: nnx.Module) -> dict[Site, Adapter]:
    """The sites that have an adapter, with it."""
    return {site: site.adapter for site in sites_of(model) if site.adapter is not None}


def vocabulary_sites(model: nnx.Module) -> list[Site]:
    """The token embeddings and the heads."""
    return [site for site in sites_of(model) if site.is_vocabulary]


def tied_ends(model: nnx.Module) -> list[tuple[Site, Site]]:
    """Each embedding and head that are one table."""
    sites = sites_of(model)
    heads = [site for site in sites if site.is_head]
    return [(s, head) for head in heads for s in sites if s.looks_up and s.layer is head.layer]


def unquantize(model: nnx.Module, names: Collection[str] | None = None) -> None:
    """Makes ordinary parameters of the named tensors, or of all."""
    for path, module in list(nnx.iter_modules(model)):
        if isinstance(module, Projection) and (
            names is None or name_of(dotted((*path, "kernel")), module.kernel) in names
        ):
            module.unquantize()


def targeted(model: nnx.Module, targets: str | Sequence[str] | None) -> list[Site]:
    """The sites that `add_lora`'s `targets` name. A target that matches nothing raises."""
    sites = [site for site in sites_of(model) if site.is_called]
    if targets is None or targets == "all-linear":
        sites = [s for s in sites if isinstance(s.layer, Projection)]
        return [s for s in sites if s.name not in CLASSIFIER_HEADS and type(s.layer) is not Router]
    patterns = [targets] if isinstance(targets, str) else list(targets)

    def matches(pattern: str, site: Site) -> bool:
        # A regular expression such as ".*" takes an embedding only if it spells its name out.
        spelt_out = not site.looks_up or site.name.rpartition(".")[2] in pattern
        as_regex = isinstance(targets, str) and spelt_out
        return any(
            is_named(name, [pattern]) or (as_regex and re.fullmatch(pattern, name))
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


def by_pattern(patterns: Mapping[str, T] | None, site: Site, default: T) -> T:
    """The value of the first regular expression that matches the end of the site's name."""
    for key, value in (patterns or {}).items():
        try:
            if re.match(rf"(.*\.)?({key})$", site.peft_name):
                return value
        except re.error as error:
            raise ValueError(
                f"The key {key!r} of rank_pattern or alpha_pattern is no regular expression "
                f"({error}). Correct it."
            ) from None
    return default
