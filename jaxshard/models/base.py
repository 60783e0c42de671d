"""What all pretrained models share, and the seam at which a pipeline cuts a single-stack one."""

import contextlib
import copy
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, NotRequired, Unpack

import jax
import numpy as np
from flax import nnx

from jaxshard.core.annotations import Config, Hidden
from jaxshard.core.capturing import is_captured
from jaxshard.core.images.pixels import pair
from jaxshard.core.text import ShownBriefly
from jaxshard.core.trees import is_traced, jit_arrays
from jaxshard.layers import dropout
from jaxshard.layers.bad_inputs import InputWatch
from jaxshard.layers.base import Layer, LayerOptions
from jaxshard.layers.contract import own_state
from jaxshard.layers.outputs import with_sums
from jaxshard.layers.precision import refuse_to_differentiate_16_bits
from jaxshard.layers.remat import Remat
from jaxshard.models.generation_config import GenerationSettings, settings_among, settings_of
from jaxshard.models.naming import WEIGHTS, WeightTable
from jaxshard.models.outputs import NOT_GATHERED, ByLayer
from jaxshard.models.provenance import Provenance
from jaxshard.models.samples import Sampler
from jaxshard.stack.layer_stack import LayerStack


class ModelOptions(LayerOptions):
    """The keyword arguments that every model takes."""

    attention: NotRequired[str]
    remat: NotRequired[Remat]
    scan_layers: NotRequired[bool]
    vocab_multiple: NotRequired[int]


@dataclasses.dataclass(repr=False)
class Origin(ShownBriefly):
    """A model's configs and its checkpoint's other files, in a form that jit can hash."""

    config: Config
    generation: GenerationSettings
    files: dict[str, bytes] = dataclasses.field(default_factory=dict)
    name: str | None = None  # the hub id or folder
    folder: Path | None = None  # where its files lay
    # Tensors that the model only carries: the shape, the type and the bytes of each.
    carried: dict[str, tuple[tuple[int, ...], Any, bytes]] = dataclasses.field(default_factory=dict)
    provenance: Provenance = dataclasses.field(default_factory=Provenance)
    dtype_from_checkpoint: bool = False  # no `param_dtype` was given, so the stored one was taken
    part_of: "Origin | None" = None  # that of the larger model which holds this one

    @property
    def has_stored_dtype(self) -> bool:
        """Whether the checkpoint chose the weights' type, for this model or one around it."""
        return self.dtype_from_checkpoint or bool(self.part_of and self.part_of.has_stored_dtype)

    def __hash__(self) -> int:
        return hash(self.config.model_type)

    def __repr__(self) -> str:
        return type(self.config).__name__


class PretrainedModel(Layer):
    """A model that has a transformers config and a weight table."""

    _shows_its_call = False  # the caller has that result
    model_type: ClassVar[str]
    other_types: ClassVar[tuple[str, ...]] = ()  # of larger models' configs, which it also takes
    table: ClassVar[WeightTable]
    base_prefix: ClassVar[str] = ""  # what some checkpoints put before the base model's names
    file_prefix: ClassVar[str] = ""  # what saving puts before all names
    unused: ClassVar[tuple[str, ...]] = ()  # globs for stored buffers and other models' parts
    carried: ClassVar[tuple[str, ...]] = ()  # globs for unread tensors that saving writes again
    copies: ClassVar[Mapping[str, str]] = {}  # tensors that a file may lack, and what they equal
    sub_config: ClassVar[str | None] = None  # where a composite config keeps this model's
    positional: ClassVar[tuple[str, ...]]  # the arguments of a call that need no name
    float32_parts: ClassVar[tuple[str, ...]] = ()  # globs for what stays float32 under float16
    # Set if rows are scored against each other, to the arguments that ask for that loss, if it has
    # one. Batches are then never cut.
    whole_batch_loss: ClassVar[Mapping[str, Any] | None] = None
    text_config_name: ClassVar[str] = "text_config"  # the sub-config that holds the vocabulary
    former_names: ClassVar[tuple[str, ...]] = ()  # that old configs have for this class
    peft_task: ClassVar[str | None] = None  # PEFT's `task_type`
    generation_inputs: ClassVar[tuple[str, ...]] = ()  # what `generate` takes beside the prompt

    def __init__(
        self,
        config: Config,
        *,
        attention: str = "auto",
        remat: Remat = False,
        scan_layers: bool = False,
        vocab_multiple: int = 128,
        **options: Unpack[LayerOptions],
    ) -> None:
        super().__init__(**options)
        config = getattr(config, self.sub_config or "", config)
        # By its class: older files give a sub-config an empty model_type.
        if getattr(type(config), "model_type", None) not in (self.model_type, *self.other_types):
            raise ValueError(
                f"{type(self).__name__} needs a transformers config of type {self.model_type!r}, "
                f"but got {getattr(config, 'model_type', type(config).__name__)!r}. Choose a class "
                "of that family, or leave out cls."
            )
        self.origin = Origin(copy.deepcopy(config), GenerationSettings.of(*self._parts_of(config)))
        self.attention, self.remat, self.vocab_multiple = attention, remat, vocab_multiple
        self.scan_layers = scan_layers

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, nnx.Module) and getattr(self, "scan_layers", False):
            value.set_attributes(scan_layers=True, raise_if_not_found=False)  # in any family
        own = vars(self).get("origin")
        if isinstance(value, PretrainedModel) and value.origin is not own:
            value.origin.part_of = value.origin.part_of or own
        if name == "generation_config":  # Flax would list the property among the attributes
            object.__setattr__(self, name, value)
        else:
            super().__setattr__(name, value)

    @classmethod
    def table_for(cls, config: Config) -> WeightTable:
        """The weight table, in a family where names depend on the config."""
        return cls.table

    @property
    def config(self) -> Any:
        """The transformers config."""
        return self.origin.config

    @property
    def generation_config(self) -> Any:
        """The transformers `GenerationConfig` that `generate` reads and `save_pretrained` writes.

        A token that is changed in `config` changes here too. Like `config`, it is shared with the
        model's clones until one of them is assigned its own.
        """
        held, text = self.origin.generation, self.text_part()
        config = held.config if text is self else text.generation_config
        vars(config).update(held.take_changes(*self._parts_of(self.config)))
        return config

    @generation_config.setter
    def generation_config(self, config: Any) -> None:
        settings_of(config)  # refuses anything else
        if (text := self.text_part()) is not self:
            text.generation_config = config
        seen = GenerationSettings.of(*self._parts_of(self.config)).seen
        self._replace_origin(generation=GenerationSettings(config, seen))

    def text_part(self) -> "PretrainedModel":
        """The language model inside this one, or else itself."""
        inner = getattr(self, "language_model", None)
        return inner if isinstance(inner, PretrainedModel) else self

    def placeholders(self) -> list[int]:
        """The ids that stand in a prompt for something else, such as an image."""
        return []

    def _parts_of(self, config: Config) -> list[Config]:
        """The configs that may name tokens, the outermost last."""
        text = getattr(config, self.text_config_name, None)
        return [text, config] if hasattr(text, "to_dict") else [config]

    def reconfigure(self, **fields: Any) -> None:
        """Sets config fields. Unlike assignment, this spares clones and reaches jitted code."""
        config = copy.deepcopy(self.config)
        for name, value in fields.items():
            if not hasattr(config, name):
                raise ValueError(f"{type(config).__name__} has no field {name!r}.")
            setattr(config, name, value)
        self.generation_config = copy.deepcopy(self.generation_config)
        self._replace_origin(config=config)
        vars(self.generation_config).update(settings_among(fields))

    def _replace_origin(self, **changes: Any) -> None:
        old = self.origin
        new = dataclasses.replace(old, **changes)
        for _, module in nnx.iter_modules(self):
            if isinstance(module, PretrainedModel) and module.origin is old:
                module.origin = new

    @property
    def mesh(self) -> Any:
        """The mesh that the weights lie on, or None."""
        return self.layout.mesh

    def __call__(
        self, *args: Any, rngs: nnx.Rngs | jax.Array | None = None, **arguments: Any
    ) -> Any:
        """Runs the model, under transformers' argument names.

        `rngs` is the dropout key for this call; the model's own random state then stays as it is.
        """
        named = dict(zip(self.positional, args, strict=False))
        if len(args) > len(named):
            raise TypeError(f"Pass the arguments after {', '.join(self.positional)} by name.")
        watch = self.start_call()
        # With a cache, a bad id stays bad, so that its NaN reaches the later calls too.
        with watch if arguments.get("cache") is None else contextlib.nullcontext():
            inputs = self.prepare(**named, **arguments)
        if rngs is None:
            output = self.run(inputs) if self.runs_in_parts(inputs) else self.execute(inputs)
        else:
            output = (seeded := dropout.reseeded(self, rngs)).execute(inputs)
            _hand_over(changing_state(seeded), self)
        return watch.nan_if_bad(output)

    def start_call(self) -> InputWatch:
        """Begins a method that users may differentiate, and returns the watch for its inputs."""
        if self.origin.has_stored_dtype:
            refuse_to_differentiate_16_bits(self)
        return InputWatch()

    def has_standard_call(self) -> bool:
        """False if a subclass has a `__call__` of its own, which `run` would bypass."""
        return type(self).__call__ is PretrainedModel.__call__

    def prepare(self, **arguments: Any) -> Any:
        """Checks a call's arguments. Every array in the result has one row for each example."""
        raise NotImplementedError

    def run(self, inputs: Any) -> Any:
        """The mathematics, on what `prepare` returned."""
        raise NotImplementedError

    def as_microbatches(self, inputs: Any, count: int) -> Any:
        """Inputs with which one call has the loss of `count` calls, on runs of adjacent rows."""
        return inputs

    def runs_in_parts(self, inputs: Any) -> bool:
        """True if the parts compile themselves, so that logits can wait until they are read."""
        return False

    def execute(self, inputs: Any) -> Any:
        """`run`, compiled even if the caller is not."""
        if self.runs_in_parts(inputs) or is_captured(self):
            return self.run(inputs)
        output, state = _compiled_run(self, inputs)
        _hand_over(state, self)
        dropout.advance(self)
        return output

    def wanted_outputs(self, arguments: dict[str, Any], known: Sequence[str] = ()) -> "Wanted":
        """Takes out the switches that all models have, and refuses arguments not `known`."""
        switches = {name: arguments.pop(name, None) for name in Wanted._fields}
        for name, harmless in (("use_cache", False), ("return_dict", True)):
            if arguments.get(name) is harmless:
                del arguments[name]
        if arguments.get("use_cache"):
            raise ValueError("For use_cache=True, pass a decoder cache=model.init_cache(...).")
        for name in [name for name in arguments if name not in known]:
            if arguments.pop(name) is not None:
                raise TypeError(
                    f"{type(self).__name__} does not take {name}. Leave it out, or put it under "
                    "batch['extra'] if it is for your loss_fn."
                )
        return Wanted(
            *(
                switch(getattr(self.config, name, False) if value is None else value, name)
                for name, value in switches.items()
            )
        )

    def is_head(self, name: str) -> bool:
        """Whether a checkpoint of another class of this family may lack the tensor."""
        return False

    def tied_names(self) -> dict[str, str]:
        """Names that a checkpoint may have for a tensor, to the name that we hold it under."""
        return {}

    def resized(self, name: str, stored: np.ndarray, shape: tuple[int, ...]) -> np.ndarray | None:
        """A position table fitted to an overridden image size; None for any other tensor."""
        return None

    @classmethod
    def fields_for_image_size(cls, config: Config, size: Any) -> dict[str, Any]:
        """The config overrides that the option `image_size` stands for."""
        fields = {"image_size": size}
        return {"vision_config": fields} if "vision_config" in config.sub_configs else fields

    def resize_processor(self, settings: dict[str, Any]) -> None:
        """Fits an image processor's settings to an overridden image size, in place."""
        height, width = pair(getattr(self.config, "vision_config", self.config).image_size)
        if "size" in settings:
            settings["size"] = {"height": height, "width": width}

    @classmethod
    def settle_config(
        cls,
        config: Config,
        fields: Mapping[str, Any],
        read_tensors: Callable[[], Mapping[str, Any]],
    ) -> None:
        """Sets in `config` what only a checkpoint's tensors, or its `fields` as written, tell."""

    @classmethod
    def exported_fields(cls, config: Config, fields: dict[str, Any]) -> dict[str, Any]:
        """What to write in config.json in place of `fields`."""
        return fields

    @classmethod
    def exported_tensors(cls, config: Config, tensors: dict[str, Any]) -> dict[str, Any]:
        """What to write in the weight files in place of `tensors`."""
        return tensors

    def sample_row(self, draw: Sampler) -> dict[str, np.ndarray]:
        """One row of made-up arguments, with labels if the loss needs them."""
        vision = getattr(self.config, "vision_config", self.config)
        if hasattr(vision, "image_size"):
            return {"pixel_values": draw.pixels(vision)}
        return {"input_ids": draw.tokens(self.config)}

    def sample_switches(self) -> dict[str, Any]:
        """The arguments that go with `sample_row` and cannot be traced."""
        return {}

    def tokens_in(self, part: str, length: int) -> int:
        """How many tokens of a row pass through the stack under the attribute `part`."""
        config = (
            getattr(self.config, "vision_config", self.config) if "vision" in part else self.config
        )
        if not hasattr(config, "patch_size"):
            return length
        (height, width), (down, across) = pair(config.image_size), pair(config.patch_size)
        return (height // down) * (width // across)


@jit_arrays
def _compiled_run(model: PretrainedModel, inputs: Any) -> Any:
    return model.run(inputs), changing_state(model)


def changing_state(model: nnx.Module) -> nnx.State:
    """The variables that a call may update, such as batch statistics. Our families have none."""
    return nnx.filter_state(own_state(model), nnx.All(nnx.Variable, nnx.Not(WEIGHTS)))


def _hand_over(state: nnx.State, model: nnx.Module) -> None:
    """Keeps what a call changed in a copy of the model."""
    if state:
        nnx.update(model, state)


class Wanted(NamedTuple):
    """What a call gathers layer by layer."""

    output_hidden_states: bool = False
    output_attentions: bool = False


def switch(value: Any, name: str) -> bool:
    """An argument that decides what is computed, and so cannot be traced."""
    if is_traced(value):
        raise ValueError(
            f"{name} decides what is computed, so it cannot pass through jit as an array. Add it "
            f"inside the jitted function, as in {{**batch, {name!r}: True}}."
        )
    return bool(value)


class SingleStack(PretrainedModel):
    """A model whose call is `head(stack(embed(inputs)), inputs)`.

    A 1F1B pipeline runs these parts itself. The inputs have a field `wanted`.
    """

    def embed(self, inputs: Any) -> Hidden:
        raise NotImplementedError

    def get_stack(self) -> LayerStack:
        raise NotImplementedError

    def layer_arguments(self, inputs: Any) -> dict[str, Any]:
        """What travels beside the activations, such as masks and positions."""
        return {}

    def head(self, hidden: Hidden, inputs: Any, by_layer: ByLayer = NOT_GATHERED) -> Any:
        raise NotImplementedError

    def can_cut(self, inputs: Any) -> bool:
        """False if the output needs more of the stack than its last hidden states."""
        return not any(inputs.wanted)

    def run_cached(self, inputs: Any) -> Any:
        """`run`, for inputs that have a `cache`."""
        raise NotImplementedError

    def run(self, inputs: Any) -> Any:
        if getattr(inputs, "cache", None) is not None:
            return self.run_cached(inputs)
        (hidden, *by_layer), sums = self.get_stack().run_with_sums(
            self.embed(inputs),
            keep_layer_inputs=inputs.wanted.output_hidden_states,
            output_attentions=inputs.wanted.output_attentions,
            **self.layer_arguments(inputs),
        )
        return with_sums(self.head(hidden, inputs, ByLayer(*by_layer)), sums)
