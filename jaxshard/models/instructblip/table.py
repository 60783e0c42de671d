"""The weight table of InstructBLIP's Q-Former. The other parts have BLIP-2's."""

from jaxshard.models.blip2.table import QFORMER_STACK

QFORMER = QFORMER_STACK | {
    "embeddings.word_embeddings": "token_embedding",
    "embeddings.position_embeddings": "position_embedding",
    "embeddings.layernorm": "norm",
}
