"""The Q-Former: a BERT whose first tokens, the queries, also attend to an image."""

import functools
from typing import Any, NamedTuple, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxshard.core.annotations import Config, EmbedsLike, Hidden, MaskLike
from jaxshard.core.arrays import as_array
from jaxshard.core.errors import check_count
from jaxshard.core.trees import is_traced
from jaxshard.layers import MLP, Attention, Dropout, LayerNorm, LayerStack, TransformerBlock
from jaxshard.layers.base import LayerOptions, Normal
from jaxshard.layers.contract import LayerOutput, LayerResult
from jaxshard.layers.outputs import with_sums
from jaxshard.layers.positions import split_mask
from jaxshard.models.base import ModelOptions, PretrainedModel
from jaxshard.models.blip2.table import OTHER_PARTS, QFORMER
from jaxshard.models.config_checks import refuse_is_causal
from jaxshard.models.naming import label_weights
from jaxshard.models.outputs import ByLayer, PooledOutput
from jaxshard.models.samples import Sampler
from jaxshard.models.text_inputs import per_token


class QFormerInputs(NamedTuple):
    tokens: Any  # the queries, then any text
    queries: int
    wanted: Any
    mask: Any = None
    image: Any = None
    image_mask: Any = None
    instruction: Any = None  # ids to follow the queries, for a Q-Former that embeds them itself

    def followed_by(self, words: jax.Array, mask: Any) -> "QFormerInputs":
        """The queries, then an embedded text."""
        mask = jnp.pad(mask, ((0, 0), (self.queries, 0)), constant_values=True)
        return self._replace(tokens=jnp.concatenate([self.tokens, words], 1), mask=mask)


class Blip2QFormerLayer(TransformerBlock):
    """All tokens attend to each other. Then queries and text go separate ways."""

    def __init__(
        self,
        config: Config,
        sees_image: bool,
        reads_text: bool,
        attention: str,
        **options: Unpack[LayerOptions],
    ) -> None:
        width, rngs = config.hidden_size, options["rngs"]
        shared: dict[str, Any] = {"kernel_init": Normal(config.initializer_range), **options}
        norm = functools.partial(LayerNorm, width, epsilon=config.layer_norm_eps, **options)
        mlp = functools.partial(
            MLP, width, config.intermediate_size, activation=config.hidden_act, **shared
        )
        attend = functools.partial(
            Attention,
            width,
            config.num_attention_heads,
            dropout=config.attention_probs_dropout_prob,
            implementation=attention,
            **shared,
        )
        super().__init__(
            attention=attend(),
            attention_norm=norm(),
            mlp=mlp(),
            mlp_norm=norm(),
            dropout=config.hidden_dropout_prob,
            norm_last=True,
            **options,
        )
        self.sees_image = sees_image
        if sees_image:
            across = attend(key_features=config.encoder_hidden_size)
            self.add_branch("cross_attention", across, norm(), rngs)
        if reads_text:
            self.add_branch("text_mlp", mlp(), norm(), rngs)

    def __call__(  # type: ignore[override]
        self, hidden: Hidden, mask: Any, image: Any, image_mask: Any, *, queries: int, **ask: Any
    ) -> LayerResult:
        attended = self.branch("attention", hidden, mask, **ask)
        hidden, across = attended.hidden, LayerOutput(attended.hidden[:, :queries])
        if queries and self.sees_image:
            across = self.branch("cross_attention", across.hidden, image_mask, keys=image, **ask)
        parts = [self.branch("mlp", across.hidden)] if queries else []
        if queries < hidden.shape[1]:
            parts.append(self.branch("text_mlp", hidden[:, queries:]))
        return attended.replace(
            hidden=self._pin(jnp.concatenate([part.hidden for part in parts], 1)),
            cross_attentions=across.attentions,
            sums=attended.sums.plus(across.sums, *(part.sums for part in parts)),
        ).or_hidden()


class Blip2QFormerModel(PretrainedModel):
    """The Q-Former, in float32 where the rest is float16. It also loads from a whole BLIP-2.

    Args of a call:
        query_embeds: `[batch, length, hidden]`: `query_length` queries, by default all, then text.
        encoder_hidden_states, encoder_attention_mask: The image that the queries attend to.
    """

    model_type, sub_config, table = "blip_2_qformer", "qformer_config", QFORMER
    base_prefix, unused = "qformer", (*OTHER_PARTS, "vision_model.*")
    positional = ("query_embeds", "query_length", "attention_mask")
    always_reads_text = False  # otherwise the config says

    def __init__(self, config: Config, **options: Unpack[ModelOptions]) -> None:
        super().__init__(config, **options)
        config, rngs = self.config, options["rngs"]
        if (kind := getattr(config, "position_embedding_type", "absolute")) != "absolute":
            raise ValueError(f"position_embedding_type={kind!r} is not supported, only 'absolute'.")
        refuse_is_causal(config, True)
        depth, every = config.num_hidden_layers, config.cross_attention_frequency
        check_count("cross_attention_frequency", every)
        self.reads_text = self.always_reads_text or config.use_qformer_text_input

        def layer(number: int, rngs: nnx.Rngs) -> Blip2QFormerLayer:
            sees_image, wide = number % every == 0, self.wide_options(rngs)
            return Blip2QFormerLayer(config, sees_image, self.reads_text, self.attention, **wide)

        group = [functools.partial(layer, n) for n in range(depth if depth % every else every)]
        wide = self.wide_options(rngs)
        self.norm = LayerNorm(config.hidden_size, epsilon=config.layer_norm_eps, **wide)
        self.dropout = Dropout(config.hidden_dropout_prob, rngs=rngs, mesh=self.layout)
        self.stack = LayerStack(group, depth, remat=self.remat, mesh=self.layout, rngs=rngs)
        label_weights(self, self.table)

    def sample_row(self, draw: Sampler) -> dict[str, np.ndarray]:
        return {
            "query_embeds": draw.floats(draw.length, self.config.hidden_size),
            "encoder_hidden_states": draw.floats(draw.length, self.config.encoder_hidden_size),
        }

    def prepare(
        self,
        query_embeds: EmbedsLike | None = None,
        query_length: Any = None,
        attention_mask: MaskLike | None = None,
        encoder_hidden_states: Any = None,
        encoder_attention_mask: MaskLike | None = None,
        **arguments: Any,
    ) -> QFormerInputs:
        config = self.config
        tokens = _sequence(query_embeds, "query_embeds", None, config.hidden_size)
        rows, length = tokens.shape[:2]
        queries = length if query_length is None else query_length
        if is_traced(queries) or queries not in range(length + 1):
            raise ValueError(f"query_length must be a Python integer from 0 to {length}.")
        if queries < length and not self.reads_text:
            raise ValueError(
                "This Q-Former has no layers for text (use_qformer_text_input=False), so every "
                "token must be a query. Leave out query_length."
            )
        mask = _mask(attention_mask, "attention_mask", tokens)
        inputs = QFormerInputs(tokens, int(queries), self.wanted_outputs(arguments), mask)
        if not queries:
            return inputs
        width = config.encoder_hidden_size
        image = _sequence(encoder_hidden_states, "encoder_hidden_states", rows, width)
        image_mask = _mask(encoder_attention_mask, "encoder_attention_mask", image)
        return inputs._replace(image=image, image_mask=image_mask)

    def run(self, inputs: QFormerInputs) -> PooledOutput:
        stack = self.stack.run(
            self.dropout(self.norm(inputs.tokens)),
            inputs.mask,
            inputs.image,
            inputs.image_mask,
            queries=inputs.queries,
            keep_layer_inputs=inputs.wanted.output_hidden_states,
            output_attentions=inputs.wanted.output_attentions,
        )
        across = tuple(layer for layer in stack.cross_attentions or () if layer is not None)
        output = PooledOutput(
            last_hidden_state=stack.hidden,
            pooler_output=stack.hidden[:, 0],
            cross_attentions=across if inputs.wanted.output_attentions else None,
            **ByLayer.of(stack).fields(stack.hidden),
        )
        return with_sums(output, stack.sums)


def _sequence(value: Any, name: str, rows: int | None, width: int) -> Any:
    array = None if value is None else as_array(value, name)
    if (
        array is None
        or array.shape[2:] != (width,)
        or not array.size
        or rows not in (None, len(array))
    ):
        found = "is missing" if array is None else f"has shape {array.shape}"
        raise ValueError(f"{name} {found}, but must be [{rows or 'batch'}, length, {width}].")
    return array


def _mask(value: Any, name: str, sequence: Any) -> Any:
    key_mask, bias = split_mask(value)
    if bias is not None:
        return jnp.broadcast_to(bias, (len(sequence), *bias.shape[1:]))
    return None if key_mask is None else per_token(key_mask, name, sequence.shape[:2])
