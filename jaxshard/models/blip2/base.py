"""The base of the BLIP-2 models: an image encoder, and a Q-Former whose queries read it."""

from typing import Any, ClassVar, NamedTuple, Unpack

import jax
import jax.numpy as jnp
import numpy as np

from jaxshard.core.annotations import Config, PixelsLike
from jaxshard.layers.base import Normal
from jaxshard.models.base import ModelOptions, PretrainedModel, Wanted
from jaxshard.models.blip2.qformer import Blip2QFormerModel, QFormerInputs
from jaxshard.models.blip2.vision import Blip2VisionModel, VisionInputs
from jaxshard.models.outputs import PooledOutput
from jaxshard.models.samples import Sampler
from jaxshard.models.text_inputs import TextInputs

IMAGE_ARGUMENTS = ("pixel_values", "interpolate_pos_encoding")


class QueryInputs(NamedTuple):
    """The checked inputs that the queries attend to: images and, in InstructBLIP, a text."""

    vision: VisionInputs
    instruction: TextInputs | None = None

    @property
    def rows(self) -> int:
        return len(self.vision.images)


class Blip2Base(PretrainedModel):
    """Holds `vision_model`, `qformer` and `query_tokens`. Subclasses use the queries' output."""

    model_type = "blip-2"
    positional: ClassVar[tuple[str, ...]] = ("pixel_values", "input_ids", "attention_mask")
    vision_class, qformer_class = Blip2VisionModel, Blip2QFormerModel

    def __init__(self, config: Config, **options: Unpack[ModelOptions]) -> None:
        super().__init__(config, **options)
        self.vision_model = self.vision_class(config, **options)
        self.qformer = self.qformer_class(config, **options)
        shape = (1, config.num_query_tokens, config.qformer_config.hidden_size)
        self.query_tokens = self.qformer.norm.parameter(  # in the Q-Former's type
            Normal(config.initializer_range), shape, (None,) * 3, options["rngs"]
        )

    def prepare_images(self, arguments: dict[str, Any], known: tuple[str, ...]) -> QueryInputs:
        """Pops and checks the image's arguments. Of the others, only `known` ones may remain."""
        wanted = self.wanted_outputs(arguments, IMAGE_ARGUMENTS + known)
        given = {name: arguments.pop(name, None) for name in IMAGE_ARGUMENTS}
        return QueryInputs(self.vision_model.prepare(**given, **wanted._asdict()))

    def qformer_inputs(self, image: jax.Array, wanted: Wanted) -> QFormerInputs:
        """The learned queries for each row, with the image features that they attend to."""
        queries = self.qformer.norm.read(self.query_tokens)
        tokens = jnp.broadcast_to(queries, (len(image), *queries.shape[1:]))
        return QFormerInputs(tokens, tokens.shape[1], wanted, image=image)

    def encode_images(self, images: QueryInputs) -> tuple[PooledOutput, PooledOutput]:
        """Runs the image encoder and then the Q-Former, and returns both outputs."""
        vision = self.vision_model.execute(images.vision)
        query_inputs = self.qformer_inputs(vision.last_hidden_state, images.vision.wanted)
        return vision, self.qformer.execute(query_inputs._replace(instruction=images.instruction))

    def query_states(self, qformer: PooledOutput) -> jax.Array:
        """The Q-Former's hidden states for the queries, without those of any text."""
        return qformer.last_hidden_state[:, : self.config.num_query_tokens]

    def get_qformer_features(self, pixel_values: PixelsLike, **arguments: Any) -> jax.Array:
        """`[batch, queries, hidden]`: what the queries read from each image."""
        with self.start_call() as watch:
            images = self.prepare_images({"pixel_values": pixel_values, **arguments}, ())
        return watch.nan_if_bad(self.query_states(self.encode_images(images)[1]))

    def sample_row(self, draw: Sampler) -> dict[str, np.ndarray]:
        text = draw.tokens(getattr(self.config, self.text_config_name))
        ids = np.hstack([self.placeholders(), text]).astype(np.int32)
        return super().sample_row(draw) | {"input_ids": ids, "attention_mask": np.ones_like(ids)}

    def sample_switches(self) -> dict[str, bool]:
        return {"image_placeholders": bool(self.placeholders())}

    def placeholders(self) -> list[int]:
        """The ids that stand for one image in a prompt. Older checkpoints have none."""
        token = self.config.image_token_index
        return [] if token is None else [token] * self.config.num_query_tokens

    def tokens_in(self, part: str, length: int) -> int:
        queries = self.config.num_query_tokens
        return queries if part == "qformer" else super().tokens_in(part, length)

    def resized(self, name: str, stored: np.ndarray, shape: tuple[int, ...]) -> np.ndarray | None:
        return self.vision_model.resized(name, stored, shape)
