"""The layers of a model that transformers knows as linear modules."""

from typing import Any, NamedTuple

from flax import nnx

from jaxshard.layers.linear import Linear
from jaxshard.models.language_head import LanguageHead
from jaxshard.models.naming import stored_as
from jaxshard.trees import dotted, metadata


class Site(NamedTuple):
    """A place for an adapter. Shape and axes are those of an `[inputs, outputs]` kernel."""

    layer: Any
    weight: nnx.Variable
    names: tuple[str, ...]  # of the module, in each layer of a stack
    shape: tuple[int, ...]
    axes: tuple[str | None, ...]
    padded_outputs: int | None = None
    owner: Any = None  # the language model, if this is its head

    @property
    def is_called(self) -> bool:
        """False inside `torch.nn.MultiheadAttention`, which would pass over PEFT's adapter."""
        return not self.names[0].endswith(("in_proj_weight", "head.attention.out_proj"))


def sites_of(model: nnx.Module) -> list[Site]:
    sites = []
    for path, module in nnx.iter_modules(model):
        if isinstance(module, Linear):
            weight = module.kernel
            stored = stored_as(dotted((*path, "kernel")), weight)
            names = tuple(
                name.removesuffix(".weight").removesuffix(".kernel") for name in stored.names
            )
            sites.append(
                Site(
                    module, weight, names, metadata(weight, "true_shape"), metadata(weight, "axes")
                )
            )
        elif isinstance(module, LanguageHead):
            head = module.get_output_embeddings()
            shape, axes = (metadata(head.embedding, name)[::-1] for name in ("true_shape", "axes"))
            names, rows = (module.head_name,), head.embedding.shape[0]
            sites.append(Site(head, head.embedding, names, shape, axes, rows, module))
    return sites
