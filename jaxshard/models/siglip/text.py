"""SigLIP's text tower."""

import functools
import json
from typing import Any, Unpack

import jax
import numpy as np
from flax import nnx

from jaxshard.core.annotations import Config, Hidden
from jaxshard.layers import Embedding, LayerNorm, LayerStack, Linear, VocabParallelEmbedding
from jaxshard.layers.base import Normal
from jaxshard.models.base import ModelOptions
from jaxshard.models.config_checks import refuse_is_causal
from jaxshard.models.naming import label_weights
from jaxshard.models.origin import Origin
from jaxshard.models.outputs import NOT_GATHERED, ByLayer, PooledOutput
from jaxshard.models.samples import Sampler
from jaxshard.models.siglip.table import BUFFERS, LOGITS, TEXT
from jaxshard.models.siglip.transformer import SiglipEncoderLayer
from jaxshard.models.siglip.vision import encoder_sizes
from jaxshard.models.single_stack import SingleStack
from jaxshard.models.text_inputs import TextInputs, checked_tokens, text_inputs

_GEMMA_VOCABULARY = 256_000
_DEFAULT_PAD = 1  # transformers' value for a config that names none


class SiglipTextModel(SingleStack):
    """Pads shorter text to `trained_length`, and pools at the last position.

    It also loads from a whole SigLIP.
    """

    model_type, sub_config, table = "siglip_text_model", "text_config", TEXT
    base_prefix, file_prefix = "text_model", "text_model."
    unused = (*BUFFERS, *LOGITS, "vision_model.*")
    positional = ("input_ids", "attention_mask")
    parent_origin: Origin | None = None  # an enclosing SiglipModel's, for the tokenizer's files

    def __init__(self, config: Config, **options: Unpack[ModelOptions]) -> None:
        super().__init__(config, **options)
        config, rngs = self.config, options["rngs"]
        refuse_is_causal(config, True)
        width, shared = config.hidden_size, self.options(rngs)
        init = Normal(width**-0.5)
        self.trained_length: int = config.max_position_embeddings

        def layer(rngs: nnx.Rngs) -> SiglipEncoderLayer:
            return SiglipEncoderLayer(
                attention=self.attention, **encoder_sizes(config), **self.options(rngs)
            )

        self.token_embedding = VocabParallelEmbedding(
            config.vocab_size,
            width,
            vocab_multiple=self.vocab_multiple,
            embedding_init=init,
            **shared,
        )
        self.position_embedding = Embedding(
            config.max_position_embeddings, width, embedding_init=init, **shared
        )
        self.stack = LayerStack(
            layer, config.num_hidden_layers, remat=self.remat, mesh=self.layout, rngs=rngs
        )
        self.norm = LayerNorm(width, epsilon=config.layer_norm_eps, **shared)
        self.projection = Linear(width, config.projection_size, kernel_init=init, **shared)
        label_weights(self, self.table)

    def prepare(self, **arguments: Any) -> TextInputs:
        wanted = self.wanted_outputs(arguments, ("input_ids", "attention_mask", "position_ids"))
        ids = checked_tokens(self.config, arguments.pop("input_ids", None), None).input_ids
        if ids.shape[1] < self.trained_length:
            ids = self._padded(ids, [name for name in arguments if arguments[name] is not None])
        inputs = text_inputs(
            self.config, self.config.max_position_embeddings, input_ids=ids, **arguments
        )
        if arguments.get("position_ids") is None:  # unlike in a decoder, padding is counted too
            positions = np.broadcast_to(np.arange(ids.shape[1], dtype="i"), inputs.shape)
            inputs = inputs._replace(position_ids=positions)
        return inputs._replace(wanted=wanted)

    def _padded(self, ids: jax.Array | np.ndarray, given: list[str]) -> jax.Array | np.ndarray:
        """Pads ids as the tokenizer would have. `given` names any masks or positions for them."""
        config, length, trained = self.config, ids.shape[1], self.trained_length

        def refusal(cause: str, advice: str = "") -> ValueError:
            return ValueError(
                f"The text has {length} tokens, but SigLIP was trained on {trained} and pools "
                f"at the last. It cannot be padded here, as {cause}. Tokenize with "
                f"padding='max_length', max_length={trained}{advice}."
            )

        if names := " and ".join(given):
            advice = f", or leave out {names}: the published models were trained without"
            raise refusal(f"the padding's {names} would be a guess", advice)
        files = (self.parent_origin or self.origin).files
        token, side = _tokenizer_padding(
            files.get("tokenizer_config.json"), files.get("tokenizer.json")
        )
        if side != "right":
            raise refusal("its tokenizer does not pad on the right")
        # SigLIP 2's configs leave the default, which is the end token of their tokenizer, Gemma's.
        is_stale = config.pad_token_id == _DEFAULT_PAD and config.vocab_size >= _GEMMA_VOCABULARY
        token = config.pad_token_id if token is None and not is_stale else token
        if token is None or not 0 <= token < config.vocab_size:
            raise refusal("neither a tokenizer nor the config's pad_token_id tells its pad token")
        widths = ((0, 0), (0, trained - length))
        return ids.__array_namespace__().pad(ids, widths, constant_values=token)

    def sample_row(self, draw: Sampler) -> dict[str, np.ndarray]:
        return {"input_ids": draw.tokens(self.config, self.config.max_position_embeddings)}

    def tokens_in(self, part: str, length: int) -> int:
        return self.config.max_position_embeddings

    def embed(self, inputs: TextInputs) -> Hidden:
        return self.token_embedding(inputs.input_ids) + self.position_embedding(inputs.position_ids)

    def get_stack(self) -> LayerStack:
        return self.stack

    def layer_arguments(self, inputs: TextInputs) -> dict[str, jax.Array | None]:
        return {"attention_mask": inputs.key_mask if inputs.bias is None else inputs.bias}

    def head(
        self, hidden: Hidden, inputs: TextInputs, by_layer: ByLayer = NOT_GATHERED
    ) -> PooledOutput:
        normed = self.norm(hidden)
        pooled = self.projection(normed[:, -1])
        return PooledOutput(
            last_hidden_state=normed, pooler_output=pooled, **by_layer.fields(hidden)
        )


@functools.lru_cache(maxsize=2)  # a tokenizer.json may have 30 MB
def _tokenizer_padding(config: bytes | None, tokenizer: bytes | None) -> tuple[int | None, str]:
    """The id that a tokenizer pads with, if its files tell, and on which side."""
    settings = json.loads(config or "{}")
    token, side = settings.get("pad_token"), settings.get("padding_side", "right")
    token = token["content"] if isinstance(token, dict) else token
    added = settings.get("added_tokens_decoder") or {
        entry["id"]: entry for entry in json.loads(tokenizer or "{}").get("added_tokens", ())
    }
    return next((int(n) for n, entry in added.items() if entry["content"] == token), None), side
