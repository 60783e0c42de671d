"""What all pretrained models share, and the seam at which a pipeline cuts a single-stack one."""

import copy
import dataclasses
from typing import Any, ClassVar, NotRequired, Unpack

import jax

from jaxshard.layers.base import Layer, LayerOptions
from jaxshard.layers.stack import LayerStack
from jaxshard.models.naming import WeightTable


class ModelOptions(LayerOptions):
    """The keyword arguments that every model takes."""

    attention: NotRequired[str]
    remat: NotRequired[bool | str]
    vocab_multiple: NotRequired[int]


@dataclasses.dataclass(repr=False)
class Origin:
    """A model's config and its checkpoint's other files, in a form that jit can hash."""

    config: Any
    files: dict[str, bytes] = dataclasses.field(default_factory=dict)

    def __hash__(self) -> int:
        return hash(self.config.model_type)

    def __repr__(self) -> str:
        return type(self.config).__name__


class PretrainedModel(Layer):
    """A model that has a transformers config and a weight table."""

    model_type: ClassVar[str]
    base_prefix: ClassVar[str]  # what a checkpoint with a head puts before the base model's names
    table: ClassVar[WeightTable]
    buffers: ClassVar[tuple[str, ...]] = ()  # globs for stored tensors that are no weights

    def __init__(
        self,
        config: Any,
        *,
        attention: str = "auto",
        remat: bool | str = False,
        vocab_multiple: int = 128,
        **options: Unpack[LayerOptions],
    ) -> None:
        super().__init__(**options)
        if getattr(config, "model_type", None) != self.model_type:
            raise ValueError(
                f"{type(self).__name__} needs a transformers config of type {self.model_type!r}, "
                f"but got {getattr(config, 'model_type', type(config).__name__)!r}. Choose a class "
                "of that family, or leave out cls."
            )
        self.origin = Origin(copy.deepcopy(config))
        self.attention, self.remat, self.vocab_multiple = attention, remat, vocab_multiple

    @property
    def config(self) -> Any:
        return self.origin.config

    @property
    def mesh(self) -> Any:
        return self.layout.mesh

    def is_head(self, name: str) -> bool:
        """Whether a checkpoint of another class of this family may lack the tensor."""
        return False

    def tied_names(self) -> dict[str, str]:
        """Names that a checkpoint may have for a tensor, to the name that we hold it under."""
        return {}


class SingleStack:
    """A model whose call is `head(stack(embed(inputs)), inputs)`, each row on its own.

    Training runs these parts itself, to pipeline them and to keep replicas' gradients apart.
    """

    def has_standard_call(self) -> bool:
        """False if a subclass has a `__call__` of its own, which the parts would bypass."""
        raise NotImplementedError

    def can_cut(self, inputs: Any) -> bool:
        """False if the output needs more of the stack than its last hidden states."""
        raise NotImplementedError

    def prepare(self, **arguments: Any) -> Any:
        """Checks a call's arguments. Every array in the result has one row for each example."""
        raise NotImplementedError

    def embed(self, inputs: Any) -> jax.Array:
        raise NotImplementedError

    def get_stack(self) -> LayerStack:
        raise NotImplementedError

    def layer_arguments(self, inputs: Any) -> dict[str, Any]:
        """What travels beside the activations: masks and positions."""
        raise NotImplementedError

    def head(self, hidden: jax.Array, inputs: Any) -> Any:
        raise NotImplementedError

    def run(self, inputs: Any) -> Any:
        """The three parts in a row."""
        raise NotImplementedError
