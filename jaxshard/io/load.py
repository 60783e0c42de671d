"""Building models: from a checkpoint, from a config, or with no weights at all."""

import dataclasses
import functools
import os
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
from flax import nnx
from jax.interpreters import partial_eval
from jax.typing import DTypeLike

from jaxshard.core.annotations import Config
from jaxshard.core.errors import printable_errors
from jaxshard.core.text import some
from jaxshard.core.trees import named_variables
from jaxshard.io.adapters.load import adapter_tensors, fit_vocabulary, for_adapter, put_adapter
from jaxshard.io.carried import carry
from jaxshard.io.configs import (
    as_json,
    build_config,
    merged,
    resizes_images,
    settle,
    with_image_size,
)
from jaxshard.io.formats.tensors import Tensor
from jaxshard.io.generation_settings import check_fetched, restore_generation_settings
from jaxshard.io.hub import HUB_OPTIONS
from jaxshard.io.matching import (
    globs_in,
    match_overridden,
    rounded,
    stored_dtype,
    without_ignored,
)
from jaxshard.io.parameters import load_all, state_dict, stored_parameters
from jaxshard.io.quantizing import empty_stacks, load_quantized
from jaxshard.io.source import Source
from jaxshard.kernels.attention import backends
from jaxshard.layers.attention import Attention
from jaxshard.layers.precision import MIXED
from jaxshard.layers.quantized import check_method
from jaxshard.layers.remat import Remat
from jaxshard.models.base import PretrainedModel
from jaxshard.models.config_checks import naming_fields
from jaxshard.models.registry import ModelClass, check_supported, model_class
from jaxshard.sharding.layout import Layout, MeshLike, Rules

_LAYOUT_OPTIONS = ("rules", "sequence_parallel", "pipeline_chunks")
_MODEL_OPTIONS = ("dtype", "param_dtype", "attention", "remat", "scan_layers", "vocab_multiple")


@printable_errors()
def from_pretrained(
    source: str | os.PathLike | Source,
    *,
    mesh: MeshLike = None,
    cls: Any = None,
    dtype: DTypeLike | None = None,
    param_dtype: DTypeLike | None = None,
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
        cls: The model class; by default the one that the config names.
        dtype: The type to compute in; by default `param_dtype`. For training, "mixed" holds
            float32 weights, and computes in bfloat16 on an accelerator that has that type.
        param_dtype: The type to hold the weights in; by default the stored one.
        quantize: "int8" or "nf4" holds the linear weights of the layer stacks in 8 or 4 bits,
            frozen. Train adapters on top.
        attention: A back end of `flash_attention`.
        remat: What the backward pass recomputes: True or "block", "selective", "attention",
            "mlp", or a `jax.checkpoint` policy.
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
    found, asked = Source.find(source, more, **hub_options), more
    recorded = found.provenance  # with an adapter, how its base was loaded
    more, ignore = (
        merged(recorded.overrides, asked),
        recorded.ignore_tensors + globs_in(ignore_tensors),
    )
    check_method(quantize := quantize or recorded.quantize)
    if found.adapter is not None:
        cls, more = for_adapter(found.adapter, found.config, cls, more)
    config = build_config(found.config, more)
    cls = model_class(config, cls)
    options: dict[str, Any] = {
        "attention": attention,
        "remat": remat,
        "vocab_multiple": vocab_multiple,
    }
    options |= {"dtype": dtype, "param_dtype": param_dtype}
    options |= {"scan_layers": True} if scan_layers else {}  # a subclass may not take it

    build = functools.partial(_built, cls, config, layout, options)
    model = _abstract(build)  # before the download, so that a bad option fails at once
    unsettled = config.to_dict()
    settle(config, lambda: found.tensors, found.config, more)
    if config.to_dict() != unsettled:
        model = _abstract(build)
    exact = match_overridden(model, found.tensors, more, ignore)
    tensors = rounded(exact, recorded.rounded_to, model.float32_parts)
    stored = stored_dtype(tensors, model.float32_parts)
    if param_dtype is None and stored != model.param_dtype:
        options["param_dtype"] = stored
        model = _abstract(build)
    _check_attention(model)
    quantized = load_quantized(model, quantize, exact) if quantize else ()
    parameters = [p for p in stored_parameters(model) if p.name not in quantized]
    types = {p.name: p.variable.get_value().dtype for p in parameters}
    tensors = {
        name: tensor.astype(types[name], name)
        for name, tensor in tensors.items()
        if name not in quantized
    }
    supplied = {*tensors, *(adapter_tensors(found.adapter) if found.adapter else ())}
    if new := [p.name for p in parameters if p.name not in supplied]:
        warnings.warn(
            f"The checkpoint has no fitting {some(new)}: this head is new. Train it.", stacklevel=2
        )
    load_all([parameter for parameter in parameters if parameter.name in tensors], tensors)
    _initialise_rest(model, build, nnx.Rngs(0) if rngs is None else rngs)
    model.origin.files, model.origin.name = dict(found.files), found.name
    model.origin.folder = found.folder and found.folder.absolute()
    model.origin.dtype_from_checkpoint = param_dtype is None
    model.origin.provenance = dataclasses.replace(
        recorded, overrides=as_json(more), ignore_tensors=ignore, quantize=quantize, exports=[]
    )
    if model.carried:
        carry(model, without_ignored(found.tensors, ignore))
    if resizes_images(more):
        model.origin.files = with_image_size(found.files, model)
    check_fetched(model, found.files, recorded)
    restore_generation_settings(model, found.config, asked)
    if found.adapter is not None:
        fit_vocabulary(model, found.adapter)
        put_adapter(model, found.adapter, rngs)
    model.eval()
    return model


@printable_errors()
def from_config(
    config: Config, *, rngs: nnx.Rngs, mesh: MeshLike = None, cls: Any = None, **more: Any
) -> Any:
    """A model from a transformers config, initialised straight into its shards, in eval mode.

    It takes the options and config overrides of `from_pretrained`. The weights depend on `rngs`
    and not on the mesh. With `quantize`, they are all initialised first, at their full size.
    """
    check_method(quantize := more.pop("quantize", None))
    model = _builder(config, mesh, cls, more)(rngs)
    _check_attention(model)
    if quantize:
        held = state_dict(model).items()
        tensors = {name: Tensor(each.shape, each.dtype, each.__getitem__) for name, each in held}
        load_quantized(model, quantize, tensors)
    model.eval()
    return model


def abstract_model(config: Config, *, mesh: MeshLike = None, cls: Any = None, **more: Any) -> Any:
    """`from_config` with shapes and shardings for weights, to compile for absent devices."""
    check_method(quantize := more.pop("quantize", None))
    model = _abstract(_builder(config, mesh, cls, more))
    if quantize:
        empty_stacks(model, quantize)
    model.eval()
    return model


def _builder(config: Config, mesh: MeshLike, cls: Any, more: dict[str, Any]) -> Callable[..., Any]:
    if not hasattr(config, "to_dict"):
        raise TypeError(
            f"The config is a {type(config).__name__}. Pass a transformers config, such as "
            "GPT2Config(...) or AutoConfig.from_pretrained(...)."
        )
    check_supported(config.model_type, config.architectures)
    layout = Layout.of(mesh, **{key: more.pop(key) for key in _LAYOUT_OPTIONS if key in more})
    options = {key: more.pop(key) for key in _MODEL_OPTIONS if key in more}
    config = build_config(config.to_dict(), more) if more else config
    cls = model_class(config, cls)
    return functools.partial(_built, cls, config, layout, options)


def _built(
    cls: ModelClass, config: Config, layout: Layout, options: dict[str, Any], rngs: nnx.Rngs
) -> PretrainedModel:
    with naming_fields(config):
        return cls(config, mesh=layout, rngs=rngs, **options)


def _abstract(build: Callable[[nnx.Rngs], Any]) -> Any:
    model = jax.eval_shape(lambda: build(nnx.Rngs(0)))
    return model.layout.abstract(model)


def _initialise_rest(
    model: PretrainedModel, build: Callable[[nnx.Rngs], Any], rngs: nnx.Rngs
) -> None:
    """Fills what no checkpoint holds. The rest of the initialisation is dropped unrun."""
    empty = {
        path: variable
        for path, variable in named_variables(model)
        if isinstance(variable.get_value(), jax.ShapeDtypeStruct)
    }
    if not empty:
        return

    def initialise(keys: dict[str, jax.Array]) -> dict[str, jax.Array]:
        fresh = dict(named_variables(build(nnx.Rngs(**keys))))
        return {path: fresh[path].get_value() for path in empty}

    shardings = {path: variable.get_value().sharding for path, variable in empty.items()}
    keys = {name: stream() for name, stream in rngs.items()}
    # Run piece by piece, a layer compiles once. As one program, every layer would.
    traced, shapes = jax.make_jaxpr(initialise, return_shape=True)(keys)
    needed, _ = partial_eval.dce_jaxpr(traced.jaxpr, [True] * len(empty), instantiate=True)
    values = jax.core.eval_jaxpr(needed, traced.consts, *jax.tree.leaves(keys))
    values = jax.tree.unflatten(jax.tree.structure(shapes), values)
    for path, value in jax.jit(lambda values: values, out_shardings=shardings)(values).items():
        empty[path].set_value(value)


def _check_attention(model: PretrainedModel) -> None:
    device = backends.target_device(model.layout)
    for _, layer in nnx.iter_modules(model):
        if isinstance(layer, Attention):
            backends.check_choice(layer.implementation, device, layer.dtype, layer.head_dim, False)
