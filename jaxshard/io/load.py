"""Building models: from a checkpoint, from a PyTorch model, from a config, or with no weights."""

import contextlib
import dataclasses
import fnmatch
import os
import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
from flax import nnx
from jax.interpreters import partial_eval
from jax.typing import DTypeLike

from jaxshard.core.annotations import Config
from jaxshard.core.errors import printable_errors
from jaxshard.core.garbage import collector_paused
from jaxshard.core.tensors import Tensor, cast
from jaxshard.core.text import some
from jaxshard.core.trees import named_variables
from jaxshard.io import text_only
from jaxshard.io.adapters.load import adapter_tensors, fit_vocabulary, for_adapter, put_adapter
from jaxshard.io.formats.pytorch import from_state_dict
from jaxshard.io.metadata import config as configs
from jaxshard.io.metadata.files import GENERATION_CONFIG
from jaxshard.io.metadata.generation_config import check_fetched, restore_generation_config
from jaxshard.io.sources.hub import HUB_OPTIONS
from jaxshard.io.sources.prequantized import split_config
from jaxshard.io.sources.source import Source
from jaxshard.io.weights.names import as_globs, match_tensors, without_ignored
from jaxshard.io.weights.parameters import (
    load_all,
    round_to,
    stored_arrays,
    stored_dtype,
    stored_parameters,
)
from jaxshard.io.weights.quantize import (
    expect_quantized,
    make_quantized_parameters,
    prepare_quantized,
)
from jaxshard.kernels.attention import backends
from jaxshard.layers.attention import Attention
from jaxshard.layers.precision import MIXED
from jaxshard.layers.quantized import check_method, quantized
from jaxshard.layers.remat import Remat
from jaxshard.models.base import PretrainedModel
from jaxshard.models.config_checks import naming_fields
from jaxshard.models.provenance import Provenance
from jaxshard.models.registry import CLASSES, ModelClass, check_supported, model_class
from jaxshard.sharding.layout import Layout, MeshLike, Rules, target_device
from jaxshard.stack.matmul_dtype import set_matmul_dtype

if TYPE_CHECKING:
    import torch

_LAYOUT_OPTIONS = ("rules", "sequence_parallel", "pipeline_chunks")
_MODEL_OPTIONS = ("dtype", "param_dtype", "attention", "remat", "scan_layers", "vocab_multiple")


@printable_errors()
def from_pretrained(
    source: str | os.PathLike | Source,
    *,
    mesh: MeshLike = None,
    cls: ModelClass | str | None = None,
    dtype: DTypeLike | None = None,
    param_dtype: DTypeLike | None = None,
    matmul_dtype: str | None = None,
    quantize: str | None = None,
    attention: str = "auto",
    remat: Remat = False,
    scan_layers: bool = False,
    sequence_parallel: bool = False,
    pipeline_chunks: int = 1,
    vocab_multiple: int = 128,
    rules: Rules | None = None,
    rngs: nnx.Rngs | None = None,
    ignore_tensors: Sequence[str] | str = (),
    **more: Any,
) -> Any:
    """Loads a checkpoint slice by slice into its shards, and returns the model in eval mode.

    Args:
        source: A hub id, a Hugging Face folder or its weight file, a PEFT adapter, a folder from
            `jaxshard convert`, or a checkpoint in a layout that `convert` recognises. An adapter's
            base is loaded with the options that it was trained with, unless you pass others.
        cls: The model class, or its name; by default the one that the config names. For a model
            that sees, a class of its language model leaves the tower off the devices.
        dtype: The type to compute in; by default `param_dtype`. For training, "mixed" holds
            float32 weights, and computes in bfloat16 on an accelerator that has that type.
        param_dtype: The type to hold the weights in; by default the stored one.
        matmul_dtype: "float8" rounds the operands of the layers' products to 8 bits, in the
            forward and backward passes. The weights are held as without it.
        quantize: "int8" or "nf4" holds the linear weights of the layer stacks in 8 or 4 bits,
            frozen. Train adapters on top. A quantised checkpoint stays so without it.
        attention: A back end of `flash_attention`.
        remat: What the backward pass recomputes: True or "block", "selective", "attention",
            "mlp", "offload", or a `jax.checkpoint` policy.
        scan_layers: Scans the layers, so that a deep model compiles sooner. It runs slower.
        sequence_parallel: Splits norms, dropout and residuals along the length.
        pipeline_chunks: Runs of layers on each stage, for the interleaved schedule.
        vocab_multiple: The vocabulary is padded to a multiple of this, in memory only.
        rules: Maps logical axes, or the standard mesh axes, to your mesh's axes.
        rngs: Seeds dropout and any new head; by default `nnx.Rngs(0)`.
        ignore_tensors: Globs for stored tensors to leave out, such as "v_head.*".
        **more: Hub options (`revision`, `token`, `cache_dir`, `subfolder`, `local_files_only`)
            and config overrides, such as `num_labels=3`.
    """
    check_method(quantize)
    if param_dtype is None and str(dtype) == MIXED:
        param_dtype = "float32"
    layout = Layout.of(
        mesh, rules=rules, sequence_parallel=sequence_parallel, pipeline_chunks=pipeline_chunks
    )
    hub_options = {key: more.pop(key) for key in HUB_OPTIONS if key in more}
    found = whole = Source.find(source, more, **hub_options)

    # An adapter's folder records the options that its base was loaded with.
    recorded = found.provenance
    overrides = configs.merge_fields(recorded.overrides, more)
    ignore = recorded.ignore_tensors + as_globs(ignore_tensors)
    check_method(quantize := quantize or recorded.quantize)
    if found.adapter is not None:
        cls, overrides = for_adapter(found.adapter, found.config, cls, overrides)
    found = text_only.part_for(whole, cls)

    # Build the model with shapes for weights before the download, so a bad option fails at once.
    # Build it again if the tensors then change its config or its type.
    config = configs.build_config(found.config, overrides)
    builder = _Builder(model_class(config, cls), config, layout, {})
    builder.options.update(attention=attention, remat=remat, vocab_multiple=vocab_multiple)
    builder.options.update(dtype=dtype, param_dtype=param_dtype)
    if param_dtype is None and "bfloat16" in map(found.config.get, ("dtype", "torch_dtype")):
        builder.options["param_dtype"] = "bfloat16"  # as the tensors most likely are
    builder.matmul_dtype = matmul_dtype
    if scan_layers:  # passed only if set, since a subclass may not take it
        builder.options["scan_layers"] = True
    model, fields = builder.abstract(), config.to_dict()
    configs.settle_config(config, lambda: found.tensors, found.config, overrides)
    if config.to_dict() != fields:
        model = builder.abstract()
    exact = match_tensors(model, found.tensors, overrides, ignore)
    tensors = round_to(exact, recorded.rounded_to, model.float32_parts)
    stored = stored_dtype(tensors, model.float32_parts)
    if param_dtype is None and stored != model.param_dtype:
        builder.options["param_dtype"] = stored
        if dtype is None and stored == "float16" and _overflows_float16(model):
            builder.options["dtype"] = MIXED
        model = builder.abstract()
    _check_attention(model)

    loaded = _load_parameters(model, tensors | prepare_quantized(model, quantize, exact))
    supplied = {*loaded, *(adapter_tensors(found.adapter) if found.adapter else ())}
    if new := [p.name for p in stored_parameters(model) if p.name not in supplied]:
        warnings.warn(
            f"The checkpoint has no fitting {some(new)}: this head is new. Train it.", stacklevel=2
        )
    _initialize_rest(model, builder, rngs)

    # Keep what saving will need from the source.
    origin = model.origin
    origin.files, origin.name = dict(found.files), found.name
    origin.folder = found.folder and found.folder.absolute()
    origin.dtype_from_checkpoint = param_dtype is None
    origin.provenance = dataclasses.replace(
        recorded,
        overrides=configs.as_json(overrides),
        ignore_tensors=ignore,
        quantize=quantize,
        exports=[],
    )
    if model.carried:
        kept = without_ignored(whole.tensors, ignore)
        names = [name for glob in model.carried for name in fnmatch.filter(kept, glob)]
        _keep_for_export(model, {name: kept[name] for name in names})
    if found is not whole and model.saved_with_tower:
        tower = text_only.tower_of(whole, ignore)
        origin.whole = whole.config if tower else None
        _keep_for_export(model, tower)
    if configs.resizes_images(overrides):
        origin.files = configs.with_image_size(found.files, model)
    check_fetched(model, found.files, recorded)
    restore_generation_config(model, found.config, more)

    if found.adapter is not None:
        fit_vocabulary(model, found.adapter)
        put_adapter(model, found.adapter, rngs)
    model.eval()
    return model


def from_torch(module: "torch.nn.Module", **options: Any) -> Any:
    """A copy of a transformers model, with the options of `from_pretrained`.

    It may be wrapped by `torch.compile` or `DistributedDataParallel`, and lie on any device. The
    tokenizer of the checkpoint that it was loaded from follows it when it is saved.
    """
    while (inner := getattr(module, "_orig_mod", getattr(module, "module", None))) is not None:
        module = inner
    if not (hasattr(module, "state_dict") and hasattr(getattr(module, "config", 0), "to_dict")):
        raise TypeError(
            f"from_torch takes a transformers model, not a {type(module).__name__}. For a file or "
            "a folder, use js.from_pretrained."
        )
    if getattr(module, "peft_config", None):
        raise ValueError(
            "This model has a PEFT adapter. Pass model.merge_and_unload(), or save the adapter and "
            "give its folder to js.from_pretrained."
        )
    names = [cls.__name__ for cls in type(module).__mro__]
    architecture = next((name for name in names if name in CLASSES), names[0])
    config = module.config.to_dict() | {"architectures": [architecture]}
    name = getattr(module, "name_or_path", None) or None
    source = Source(name, config, lambda: from_state_dict(module.state_dict()), files={})
    if name is not None:
        with contextlib.suppress(OSError, ValueError):  # it may name no checkpoint that we can open
            commit = getattr(module.config, "_commit_hash", None)
            original = Source.reopen(Provenance(name, commit), local_files_only=True)
            source.files, source.provenance = original.files, original.provenance
    if (settings := getattr(module, "generation_config", None)) is not None:
        source.files[GENERATION_CONFIG] = settings.to_json_string().encode()
    return from_pretrained(source, **options)


@printable_errors()
def from_config(
    config: Config,
    *,
    rngs: nnx.Rngs,
    mesh: MeshLike = None,
    cls: ModelClass | str | None = None,
    quantize: str | None = None,
    **more: Any,
) -> Any:
    """A model from a transformers config, initialised straight into its shards, in eval mode.

    It takes the options and config overrides of `from_pretrained`. The weights depend on `rngs`
    and not on the mesh. With `quantize`, they are all initialised first, at their full size.
    """
    check_method(quantize)
    model = _Builder.of(config, mesh, cls, **more).build(rngs)
    _check_attention(model)
    if quantize:
        make_quantized_parameters(model, quantize, quantized)
    model.eval()
    return model


def abstract_model(config: Config, *, quantize: str | None = None, **options: Any) -> Any:
    """`from_config` with shapes and shardings for weights, to compile for absent devices."""
    check_method(quantize)
    model = _Builder.of(config, **options).abstract()
    if published := split_config(config.to_dict())[1]:
        expect_quantized(model, published, quantize)
    elif quantize:
        make_quantized_parameters(model, quantize)
    model.eval()
    return model


@dataclasses.dataclass
class _Builder:
    """A model class with the arguments for its constructor."""

    cls: ModelClass
    config: Config
    layout: Layout
    options: dict[str, Any]
    matmul_dtype: str | None = None

    @staticmethod
    def of(
        config: Config, mesh: MeshLike = None, cls: ModelClass | str | None = None, **more: Any
    ) -> "_Builder":
        """Sorts the keywords into options of the layout, options of the model, and overrides."""
        if not hasattr(config, "to_dict"):
            raise TypeError(
                f"The config is a {type(config).__name__}. Pass a transformers config, such as "
                "GPT2Config(...) or AutoConfig.from_pretrained(...)."
            )
        check_supported(config.model_type, config.architectures)
        layout = Layout.of(mesh, **{key: more.pop(key) for key in _LAYOUT_OPTIONS if key in more})
        options = {key: more.pop(key) for key in _MODEL_OPTIONS if key in more}
        matmul_dtype = more.pop("matmul_dtype", None)
        config = configs.build_config(config.to_dict(), more) if more else config
        return _Builder(model_class(config, cls), config, layout, options, matmul_dtype)

    def build(self, rngs: nnx.Rngs) -> PretrainedModel:
        with naming_fields(self.config):
            model = self.cls(self.config, mesh=self.layout, rngs=rngs, **self.options)
        if self.matmul_dtype is not None:
            set_matmul_dtype(model, self.matmul_dtype)
        return model

    @collector_paused()
    def abstract(self) -> PretrainedModel:
        """The model with a `ShapeDtypeStruct` in place of each array."""
        model = jax.eval_shape(lambda: self.build(nnx.Rngs(0)))
        return model.layout.abstract(model)


def _overflows_float16(model: PretrainedModel) -> bool:
    return any(getattr(part, "overflows_float16", False) for _, part in nnx.iter_modules(model))


def _load_parameters(model: PretrainedModel, tensors: Mapping[str, Tensor]) -> Collection[str]:
    """Fills each parameter that has a tensor, in the parameter's type. Returns their names."""
    parameters = [p for p in stored_arrays(model) if p.name in tensors]
    typed = {p.name: tensors[p.name].astype(p.variable.dtype, p.name) for p in parameters}
    load_all(parameters, typed)
    return typed.keys()


def _initialize_rest(model: PretrainedModel, builder: _Builder, rngs: nnx.Rngs | None) -> None:
    """Initialises what the checkpoint did not fill, such as dropout's keys and a new head."""
    empty = {
        path: variable
        for path, variable in named_variables(model)
        if isinstance(variable.get_value(), jax.ShapeDtypeStruct)
    }
    if not empty:
        return

    def initialize(keys: dict[str, jax.Array]) -> dict[str, jax.Array]:
        fresh = dict(named_variables(builder.build(nnx.Rngs(**keys))))
        return {path: fresh[path].get_value() for path in empty}

    shardings = {path: variable.get_value().sharding for path, variable in empty.items()}
    keys = {name: stream() for name, stream in (nnx.Rngs(0) if rngs is None else rngs).items()}
    # Trace the whole constructor, drop what the loaded weights would have needed, and run the rest
    # one operation at a time. Under jit it would compile each layer anew, and this compiles one.
    with collector_paused():
        traced, shapes = jax.make_jaxpr(initialize, return_shape=True)(keys)
    needed, _ = partial_eval.dce_jaxpr(traced.jaxpr, [True] * len(empty), instantiate=True)
    values = jax.core.eval_jaxpr(needed, traced.consts, *jax.tree.leaves(keys))
    values = jax.tree.unflatten(jax.tree.structure(shapes), values)
    for path, value in jax.jit(lambda values: values, out_shardings=shardings)(values).items():
        empty[path].set_value(value)


def _keep_for_export(model: PretrainedModel, stored: Mapping[str, Tensor]) -> None:
    """Keeps on the host the tensors that the model never reads, but that its exports must have."""
    tensors = cast(stored, model.param_dtype)
    model.origin.carried |= {n: (t.shape, t.dtype, t.read().tobytes()) for n, t in tensors.items()}


def _check_attention(model: PretrainedModel) -> None:
    """Raises now, and not at the first call, if the chosen attention back end cannot run."""
    device = target_device(model.layout)
    for _, layer in nnx.iter_modules(model):
        if isinstance(layer, Attention):
            backends.check_choice(layer.implementation, device, layer.dtype, layer.head_dim, False)
