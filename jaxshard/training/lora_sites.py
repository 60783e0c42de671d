"""The layers of a model that transformers knows as linear modules."""

import dataclasses
from typing import Any, NamedTuple

from flax import nnx

from jaxshard.description import Description, described, name_of, without_numbers
from jaxshard.layers.linear import Linear
from jaxshard.models.language_head import LanguageHead
from jaxshard.trees import dotted


class Site(NamedTuple):
    """A place for an adapter."""

    layer: Any
    name: str  # of the module
    kernel: Description  # as `[inputs, outputs]`, under the module's name
    padded_outputs: int | None = None
    owner: Any = None  # the language model, if this is its head

    @property
    def is_called(self) -> bool:
        """False inside `torch.nn.MultiheadAttention`, which would pass over PEFT's adapter."""
        return not self.name.endswith(("in_proj_weight", "head.attention.out_proj"))


def sites_of(model: nnx.Module) -> list[Site]:
    sites = []
    for path, module in nnx.iter_modules(model):
        if isinstance(module, Linear):
            weight, about = dotted((*path, "kernel")), described(module.kernel)
            name, pattern = (
                each.removesuffix(".weight").removesuffix(".kernel")
                for each in (name_of(weight, module.kernel), about.name or without_numbers(weight))
            )
            sites.append(Site(module, name, dataclasses.replace(about, name=pattern)))
        elif isinstance(module, LanguageHead):
            head, name = module.get_output_embeddings(), module.head_name
            about = described(head.embedding)
            kernel = Description(about.shape[::-1], (about.axes or ())[::-1], name=name)
            sites.append(Site(head, name, kernel, head.embedding.shape[0], module))
    return sites
