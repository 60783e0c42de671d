"""Type aliases for common arrays. A user's `...Like` may also be nested lists."""

from typing import TYPE_CHECKING, Any, TypeAlias

from jaxtyping import Array, ArrayLike, Bool, Float, Int, Shaped

if TYPE_CHECKING:
    from transformers import GenerationConfig as GenerationConfig
    from transformers import PreTrainedConfig as Config
else:
    Config = GenerationConfig = Any  # transformers is slow to import

Hidden: TypeAlias = Float[Array, "batch length *features"]
Heads: TypeAlias = Float[Array, "batch length heads head_dim"]
Ids: TypeAlias = Int[Array, "batch length"]
KeyMask: TypeAlias = Bool[Array, "batch length"]  # true for real tokens
IdsLike: TypeAlias = Int[ArrayLike, "batch length"]
MaskLike: TypeAlias = Shaped[ArrayLike, "batch *heads_and_queries keys"]
EmbedsLike: TypeAlias = Float[ArrayLike, "batch length features"]
PixelsLike: TypeAlias = Float[ArrayLike, "batch channels height width"]
