"""What a family tells loading and saving about its checkpoints."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar, TypeVar

import numpy as np

from jaxshard.core.annotations import Config
from jaxshard.core.images.pixels import pair
from jaxshard.core.tensors import Tensor as Stored
from jaxshard.core.tensors import renamed
from jaxshard.models.naming import WeightTable

Tensor = TypeVar("Tensor")


class AlwaysFloat32(str):
    """A glob in `float32_parts` for tensors that stay float32 under bfloat16 too."""


class CheckpointHooks:
    """The part of `PretrainedModel` that describes its files. A family needs only `table`."""

    config: Config
    table: ClassVar[WeightTable]
    base_prefix: ClassVar[str] = ""  # what some checkpoints put before the base model's names
    file_prefix: ClassVar[str] = ""  # what saving puts before all names
    unused: ClassVar[tuple[str, ...]] = ()  # globs for stored buffers and other models' parts
    carried: ClassVar[tuple[str, ...]] = ()  # globs for unread tensors that saving writes again
    copies: ClassVar[Mapping[str, str]] = {}  # tensors that a file may lack, and what they equal
    float32_parts: ClassVar[tuple[str, ...]] = ()  # globs for what stays float32 under float16
    overflows_float16: ClassVar[bool] = False  # so a float16 file computes as "mixed" by default
    keeps_experts_fused: ClassVar[bool] = False  # transformers cannot read its experts one by one
    # Words in the table's names, and how files with a tensor for each expert spell them.
    expert_spellings: ClassVar[Mapping[str, str]] = {}
    saved_with_tower: ClassVar[bool] = False  # if it came from a checkpoint that also sees
    former_names: ClassVar[tuple[str, ...]] = ()  # that old configs have for this class
    needs_cls: ClassVar[bool] = False  # without `cls`, its checkpoints load as the main class
    peft_task: ClassVar[str | None] = None  # PEFT's `task_type`

    @classmethod
    def table_for(cls, config: Config) -> WeightTable:
        """The weight table, in a family where names depend on the config."""
        return cls.table

    def is_head(self, name: str) -> bool:
        """Whether a tensor is the head's, which a checkpoint of another class may lack."""
        return False

    def tied_names(self) -> dict[str, str]:
        """Maps a checkpoint's other names for a tied tensor to the one that the model has."""
        return {}

    def resized(self, name: str, stored: np.ndarray, shape: tuple[int, ...]) -> np.ndarray | None:
        """A position table fitted to an overridden image size; None for any other tensor."""
        return None

    @classmethod
    def fields_for_image_size(cls, config: Config, size: int | tuple[int, int]) -> dict[str, Any]:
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
    def imported_tensors(cls, config: Config, tensors: Mapping[str, Stored]) -> dict[str, Stored]:
        """A file's tensors under the table's names and in its layout, if some files differ."""
        # transformers saves a language model that it took from a larger one under that one's names.
        inner, own = f"{cls.base_prefix}.language_model.", f"{cls.base_prefix}."
        tensors = cls.respelled(tensors)
        return renamed(tensors, lambda name: name.replace(inner, own, name.startswith(inner)))

    @classmethod
    def respelled(cls, tensors: Mapping[str, Stored], for_file: bool = False) -> dict[str, Stored]:
        """The tensors without their `expert_spellings`, or `for_file` with them."""
        words = dict(pair if for_file else pair[::-1] for pair in cls.expert_spellings.items())

        def respell(name: str) -> str:
            *modules, leaf = name.split(".")
            return ".".join([*(words.get(module, module) for module in modules), leaf])

        return renamed(tensors, respell)

    @classmethod
    def file_name(cls, name: str) -> str:
        """The name that saving gives a tensor of the table."""
        return cls.file_prefix + name

    @classmethod
    def as_published(cls, tensors: dict[str, Stored]) -> dict[str, Stored]:
        """A model's tensors in the layout that saving gives them, if the table's is another."""
        return tensors

    @classmethod
    def exported_fields(cls, config: Config, fields: dict[str, Any]) -> dict[str, Any]:
        """What to write in config.json in place of `fields`."""
        return fields

    @classmethod
    def exported_tensors(cls, config: Config, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """What to write in the weight files in place of `tensors`."""
        return tensors
