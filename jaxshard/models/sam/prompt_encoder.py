"""SAM's prompt encoder: points and boxes become tokens, and a mask is added to the image."""

from collections.abc import Iterable
from typing import ClassVar, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxshard.core.annotations import Config
from jaxshard.core.padding import pad_axis
from jaxshard.layers import Conv, Embedding, Layer, LayerNorm
from jaxshard.layers.base import LayerOptions, Normal
from jaxshard.layers.mlp import get_activation
from jaxshard.models.naming import Buffer
from jaxshard.models.sam.prompts import CORNERS, LABELS, NO_POINT, PADDING, Prompts


class PromptEncoder(Layer):
    """Embeds prompts for image features of `side` by `side`.

    With `tied`, the points' and the image's positions share one Fourier matrix.
    """

    labels: ClassVar[tuple[int, ...]] = LABELS  # those that a point may have

    def __init__(
        self, config: Config, side: int, tied: bool, **options: Unpack[LayerOptions]
    ) -> None:
        super().__init__(**options)
        if config.num_point_embeddings <= max(CORNERS):
            raise ValueError(
                f"The config has num_point_embeddings = {config.num_point_embeddings}, but "
                "background, foreground and a box's corners take 4. Correct it."
            )

        def fourier() -> Buffer:
            matrix = self.parameter(Normal(1.0), (2, width // 2), (None, None), options["rngs"])
            return Buffer(matrix[...], **matrix.get_metadata())

        width, channels = config.hidden_size, config.mask_input_channels
        self.image_size, self.side = config.image_size, side
        self.activation = config.hidden_act
        self.fourier = fourier()
        if not tied:
            self.point_fourier = fourier()
        self.kinds = self._build_kinds(config.num_point_embeddings, width, options)
        self.no_point, self.no_mask = Embedding(1, width, **options), Embedding(1, width, **options)
        self.mask_halve = Conv(1, channels // 4, 2, patches=True, **options)
        self.mask_halve_norm = LayerNorm(channels // 4, epsilon=config.layer_norm_eps, **options)
        self.mask_quarter = Conv(channels // 4, channels, 2, patches=True, **options)
        self.mask_quarter_norm = LayerNorm(channels, epsilon=config.layer_norm_eps, **options)
        self.mask_widen = Conv(channels, width, 1, **options)

    def _build_kinds(
        self, count: int, width: int, options: LayerOptions
    ) -> Iterable[Embedding] | Embedding:
        """An embedding for each kind of point: background, foreground and a box's two corners."""
        return nnx.List([Embedding(1, width, **options) for _ in range(count)])

    def _closing_kinds(self, prompts: Prompts, has_point: jax.Array) -> jax.Array:
        """The kinds of token after the points: a box's corners, or one that says it has none."""
        unboxed = jnp.where(has_point, NO_POINT, PADDING)
        if prompts.boxes is None:
            return unboxed[..., None][..., : int(prompts.points is not None)]
        first = jnp.where(prompts.has_box, CORNERS[0], unboxed)
        return jnp.stack([first, jnp.where(prompts.has_box, CORNERS[1], PADDING)], -1)

    def fourier_features(
        self, coordinates: jax.Array | np.ndarray, of_points: bool = False
    ) -> jax.Array:
        """Fourier features of `[..., 2]` coordinates, given as (x, y) from 0 to 1."""
        is_untied = of_points and hasattr(self, "point_fourier")
        matrix = self.read(self.point_fourier if is_untied else self.fourier, jnp.float32)
        angles = 2 * np.pi * jnp.matmul(2 * coordinates - 1, matrix, precision="highest")
        return jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], -1).astype(self.dtype)

    def image_positions(self) -> jax.Array:
        """The `[rows * columns, hidden]` position encoding of the patches' centres."""
        centres = (np.arange(self.side, dtype=np.float32) + 0.5) / self.side
        return self.fourier_features(np.stack(np.meshgrid(centres, centres), -1).reshape(-1, 2))

    def sparse(self, prompts: Prompts, batch: int) -> tuple[jax.Array, jax.Array]:
        """Points and boxes as `[batch, prompts, tokens, hidden]`, and false for padding."""
        shape = (batch, prompts.per_image)
        coordinates, kinds = jnp.zeros((*shape, 0, 2)), jnp.zeros((*shape, 0), jnp.int32)
        if prompts.points is not None and prompts.labels is not None:
            coordinates, kinds = prompts.points, prompts.labels
        closing = self._closing_kinds(prompts, (kinds != PADDING).any(-1))
        kinds = jnp.concatenate([kinds, closing], 2)
        if prompts.boxes is not None:
            coordinates = jnp.concatenate([coordinates, prompts.boxes.reshape(*shape, 2, 2)], 2)
        coordinates = pad_axis(coordinates, 2, kinds.shape[2])
        by_kind = [self.kinds] if isinstance(self.kinds, Embedding) else self.kinds
        tables = (self.no_point, *by_kind)
        learned = jnp.concatenate([self.read(table.embedding) for table in tables])
        features = self.fourier_features((coordinates + 0.5) / self.image_size, of_points=True)
        tokens = jnp.where((kinds >= 0)[..., None], features, 0)
        tokens += jax.nn.one_hot(kinds - NO_POINT, len(learned), dtype=self.dtype) @ learned
        if prompts.labels is not None:  # under jit an unknown label cannot raise
            known = jnp.isin(prompts.labels, np.array(self.labels))
            tokens = jnp.where(known.all(-1)[..., None, None], tokens, jnp.nan)
        return tokens, kinds != PADDING

    def dense(self, masks: jax.Array | None) -> jax.Array:
        """Embeds masks, to be added to the image's `[batch, rows * columns, hidden]` features."""
        if masks is None:
            return self.read(self.no_mask.embedding)[None]
        activation = get_activation(self.activation)
        halved = activation(self.mask_halve_norm(self.mask_halve(masks)))
        quartered = activation(self.mask_quarter_norm(self.mask_quarter(halved)))
        return jax.lax.collapse(self.mask_widen(quartered), 1, 3)
