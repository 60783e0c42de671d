"""The parallel layers that the models are made of, for building models of your own.

Each takes plain sizes, then `rngs` and optionally `mesh`, `dtype` and `param_dtype`.
"""

from jaxshard.layers.attention import Attention
from jaxshard.layers.base import Layer
from jaxshard.layers.block import TransformerBlock
from jaxshard.layers.cache import KVCache
from jaxshard.layers.contract import Sums
from jaxshard.layers.convolution import Conv, ConvTranspose
from jaxshard.layers.decoder_blocks import GPTBlock, Qwen2DecoderLayer
from jaxshard.layers.dropout import Dropout
from jaxshard.layers.embedding import Embedding, VocabParallelEmbedding
from jaxshard.layers.experts import MixtureOfExperts
from jaxshard.layers.linear import ColumnParallelLinear, Linear, RowParallelLinear
from jaxshard.layers.loss import TokenLoss, cross_entropy
from jaxshard.layers.mlp import MLP
from jaxshard.layers.norm import LayerNorm, RMSNorm
from jaxshard.layers.rotary import Rotary
from jaxshard.layers.stack import LayerStack

__all__ = [
    "MLP",
    "Attention",
    "ColumnParallelLinear",
    "Conv",
    "ConvTranspose",
    "Dropout",
    "Embedding",
    "GPTBlock",
    "KVCache",
    "Layer",
    "LayerNorm",
    "LayerStack",
    "Linear",
    "MixtureOfExperts",
    "Qwen2DecoderLayer",
    "RMSNorm",
    "Rotary",
    "RowParallelLinear",
    "Sums",
    "TokenLoss",
    "TransformerBlock",
    "VocabParallelEmbedding",
    "cross_entropy",
]
