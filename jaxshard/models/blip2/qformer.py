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
from jaxshard.models.base import ModelOptions, PretrainedModel, Wanted
from jaxshard.models.blip2.table import OTHER_PARTS, QFORMER
from jaxshard.models.config_checks import refuse_is_causal
from jaxshard.models.naming import label_weights
from jaxshard.models.outputs import ByLayer, PooledOutput
from jaxshard.models.samples import Sampler
from jaxshard.models.text_inputs import TextInputs, per_token


class QFormerInputs(NamedTuple):
    """The Q-Former's checked arguments. A mask is `[batch, keys]`, or a bias of four axes."""

    tokens: Hidden  # the queries, then any text
    queries: int
    wanted: Wanted
    mask: jax.Array | None = None
    image: Hidden | None = None
    image_mask: jax.Array | None = None
    instruction: TextInputs | None = None  # for InstructBLIP's, which embeds the text itself

    def followed_by(self, words: jax.Array, mask: jax.Array) -> "QFormerInputs":
        """Appends an embedded text to the queries."""
        mask = jnp.pad(mask, ((0, 0), (self.queries, 0)), constant_values=True)
        return self._replace(tokens=jnp.concatenate([self.tokens, words], 1), mask=mask)


class Blip2QFormerLayer(TransformerBlock):
    """Self-attention over all tokens, cross-attention for the queries, and an MLP for each kind."""

    def __init__(
        self,
        config: Config,
        attends_to_image: bool,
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
        self.attends_to_image = attends_to_image
        if attends_to_image:
            crossed = attend(key_features=config.encoder_hidden_size)
            self.add_branch("cross_attention", crossed, norm(), rngs)
        if reads_text:
            self.add_branch("text_mlp", mlp(), norm(), rngs)

    def __call__(  # type: ignore[override]
        self,
        hidden: Hidden,
        mask: jax.Array | None,
        image: Hidden | None,
        image_mask: jax.Array | None,
        *,
        queries: int,
        **inputs: bool,
    ) -> LayerResult:
        attended = self.branch("attention", hidden, mask, **inputs)
        hidden, crossed = attended.hidden, LayerOutput(attended.hidden[:, :queries])
        if queries and self.attends_to_image:
            crossed = self.branch(
                "cross_attention", crossed.hidden, image_mask, keys=image, **inputs
            )
        parts = [self.branch("mlp", crossed.hidden)] if queries else []
        if queries < hidden.shape[1]:
            parts.append(self.branch("text_mlp", hidden[:, queries:]))
        return attended.replace(
            hidden=self._pin(jnp.concatenate([part.hidden for part in parts], 1)),
            cross_attentions=crossed.attentions,
            sums=attended.sums.plus(crossed.sums, *(part.sums for part in parts)),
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

        def layer(attends_to_image: bool, rngs: nnx.Rngs) -> Blip2QFormerLayer:
            return Blip2QFormerLayer(
                config, attends_to_image, self.reads_text, self.attention, **self.wide_options(rngs)
            )

        with_image, without = functools.partial(layer, True), functools.partial(layer, False)
        builders = [without if number % every else with_image for number in range(depth)]
        wide = self.wide_options(rngs)
        self.norm = LayerNorm(config.hidden_size, epsilon=config.layer_norm_eps, **wide)
        self.dropout = Dropout(config.hidden_dropout_prob, rngs=rngs, mesh=self.layout)
        self.stack = LayerStack(builders, depth, remat=self.remat, mesh=self.layout, rngs=rngs)
        label_weights(self, self.table)

    def sample_row(self, draw: Sampler) -> dict[str, np.ndarray]:
        return {
            "query_embeds": draw.floats(draw.length, self.config.hidden_size),
            "encoder_hidden_states": draw.floats(draw.length, self.config.encoder_hidden_size),
        }

    def prepare(
        self,
        query_embeds: EmbedsLike | None = None,
        query_length: int | None = None,
        attention_mask: MaskLike | None = None,
        encoder_hidden_states: EmbedsLike | None = None,
        encoder_attention_mask: MaskLike | None = None,
        **arguments: Any,
    ) -> QFormerInputs:
        config = self.config
        tokens = _checked_sequence(query_embeds, "query_embeds", None, config.hidden_size)
        rows, length = tokens.shape[:2]
        queries = length if query_length is None else query_length
        if is_traced(queries) or queries not in range(length + 1):
            raise ValueError(f"query_length must be a Python integer from 0 to {length}.")
        if queries < length and not self.reads_text:
            raise ValueError(
                "This Q-Former has no layers for text (use_qformer_text_input=False), so every "
                "token must be a query. Leave out query_length."
            )
        mask = _checked_mask(attention_mask, "attention_mask", tokens)
        inputs = QFormerInputs(tokens, int(queries), self.wanted_outputs(arguments), mask)
        if not queries:
            return inputs
        width = config.encoder_hidden_size
        image = _checked_sequence(encoder_hidden_states, "encoder_hidden_states", rows, width)
        image_mask = _checked_mask(encoder_attention_mask, "encoder_attention_mask", image)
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
        crossed = tuple(layer for layer in stack.cross_attentions or () if layer is not None)
        output = PooledOutput(
            last_hidden_state=stack.hidden,
            pooler_output=stack.hidden[:, 0],
            cross_attentions=crossed if inputs.wanted.output_attentions else None,
            **ByLayer.of(stack).fields(stack.hidden),
        )
        return with_sums(output, stack.sums)


def _checked_sequence(value: EmbedsLike | None, name: str, rows: int | None, width: int) -> Hidden:
    array = None if value is None else as_array(value, name)
    fits = array is not None and array.shape[2:] == (width,) and rows in (None, len(array))
    if array is None or not fits or not array.size:
        found = "is missing" if array is None else f"has shape {array.shape}"
        raise ValueError(f"{name} {found}, but must be [{rows or 'batch'}, length, {width}].")
    return array


def _checked_mask(value: MaskLike | None, name: str, sequence: Hidden) -> jax.Array | None:
    rows, length = sequence.shape[:2]
    key_mask, bias = split_mask(value)
    if bias is not None:
        return jnp.broadcast_to(bias, (rows, *bias.shape[1:]))
    return None if key_mask is None else per_token(key_mask, name, (rows, length))
