"""The public names. `jaxshard` imports this when one is first used."""

import jaxshard.drawing as drawing
import jaxshard.layers as layers
import jaxshard.models as models
from jaxshard.checkpointing.arrays import checkpoint_state, load_checkpoint_state
from jaxshard.checkpointing.checkpoints import Checkpoints
from jaxshard.core.compilation_cache import enable_compilation_cache
from jaxshard.data.batches import pad_batch
from jaxshard.data.chats.pairs import tokenize_pairs
from jaxshard.data.chats.prompts import tokenize_prompts
from jaxshard.data.chats.tokenize import tokenize_chats
from jaxshard.data.files import read_rows
from jaxshard.data.packing import pack
from jaxshard.data.rewards import Rewards
from jaxshard.data.rollouts import rollout_batch
from jaxshard.data.shuffling import ShuffledBatches, hold_out
from jaxshard.generation.engine.engine import Engine, generate_batch
from jaxshard.generation.engine.requests import Completion, Update
from jaxshard.generation.generate import generate
from jaxshard.io.adapters.load import load_lora
from jaxshard.io.adapters.save import save_lora
from jaxshard.io.load import from_config, from_pretrained, from_torch
from jaxshard.io.processor import load_processor
from jaxshard.io.save import check_output_folder, save_pretrained
from jaxshard.io.state_dict import load_state_dict, state_dict
from jaxshard.kernels.attention import FactoredBias, flash_attention
from jaxshard.layers import GPTBlock, KVCache, Qwen2DecoderLayer
from jaxshard.lora.adapters import add_lora, merge_lora, without_lora
from jaxshard.losses.predictions import token_kl
from jaxshard.models.blip2 import (
    Blip2ForConditionalGeneration,
    Blip2ForImageTextRetrieval,
    Blip2Model,
    Blip2QFormerModel,
    Blip2VisionModel,
)
from jaxshard.models.gemma2 import (
    Gemma2ForCausalLM,
    Gemma2ForSequenceClassification,
    Gemma2ForTokenClassification,
    Gemma2Model,
)
from jaxshard.models.gemma3 import (
    Gemma3ForCausalLM,
    Gemma3ForConditionalGeneration,
    Gemma3ForSequenceClassification,
    Gemma3TextForSequenceClassification,
    Gemma3TextModel,
)
from jaxshard.models.gpt import (
    GPT2ForSequenceClassification,
    GPT2ForTokenClassification,
    GPT2LMHeadModel,
    GPT2Model,
)
from jaxshard.models.gpt_oss import (
    GptOssForCausalLM,
    GptOssForSequenceClassification,
    GptOssForTokenClassification,
    GptOssModel,
)
from jaxshard.models.idefics3 import (
    Idefics3ForConditionalGeneration,
    SmolVLMForConditionalGeneration,
)
from jaxshard.models.instructblip import InstructBlipForConditionalGeneration
from jaxshard.models.mistral import (
    MistralForCausalLM,
    MistralForSequenceClassification,
    MistralForTokenClassification,
    MistralModel,
)
from jaxshard.models.mixtral import (
    MixtralForCausalLM,
    MixtralForSequenceClassification,
    MixtralForTokenClassification,
    MixtralModel,
)
from jaxshard.models.opt import OPTForCausalLM, OPTModel
from jaxshard.models.qwen2 import (
    LlamaForCausalLM,
    LlamaForSequenceClassification,
    LlamaForTokenClassification,
    LlamaModel,
    Qwen2ForCausalLM,
    Qwen2ForSequenceClassification,
    Qwen2ForTokenClassification,
    Qwen2Model,
)
from jaxshard.models.qwen2_moe import (
    Qwen2MoeForCausalLM,
    Qwen2MoeForSequenceClassification,
    Qwen2MoeForTokenClassification,
    Qwen2MoeModel,
)
from jaxshard.models.qwen3 import (
    Qwen3ForCausalLM,
    Qwen3ForSequenceClassification,
    Qwen3ForTokenClassification,
    Qwen3Model,
)
from jaxshard.models.qwen3_5 import (
    Qwen3_5ForCausalLM,
    Qwen3_5ForSequenceClassification,
    Qwen3_5ForTokenClassification,
    Qwen3_5TextForSequenceClassification,
    Qwen3_5TextModel,
)
from jaxshard.models.qwen3_5_moe import Qwen3_5MoeForCausalLM, Qwen3_5MoeTextModel
from jaxshard.models.qwen3_moe import (
    Qwen3MoeForCausalLM,
    Qwen3MoeForSequenceClassification,
    Qwen3MoeForTokenClassification,
    Qwen3MoeModel,
)
from jaxshard.models.qwen_vl import (
    Qwen2_5_VLForCausalLM,
    Qwen2_5_VLForConditionalGeneration,
    Qwen3_5ForConditionalGeneration,
    Qwen3_5MoeForConditionalGeneration,
    Qwen3VLForCausalLM,
    Qwen3VLForConditionalGeneration,
    Qwen3VLMoeForCausalLM,
    Qwen3VLMoeForConditionalGeneration,
)
from jaxshard.models.registry import register
from jaxshard.models.sam import SamModel, SamPredictor, SamVisionModel
from jaxshard.models.sam2 import Sam2Model, Sam2VisionModel
from jaxshard.models.sam2_video import Sam2VideoModel, Sam2VideoPredictor
from jaxshard.models.siglip import (
    SiglipForImageClassification,
    SiglipModel,
    SiglipTextModel,
    SiglipVisionModel,
    VisionTransformer,
)
from jaxshard.models.t5 import T5ForConditionalGeneration
from jaxshard.models.vocabulary import resize_token_embeddings
from jaxshard.planning.planner import plan
from jaxshard.sharding.layout import Layout
from jaxshard.sharding.mesh import make_mesh, parse_mesh
from jaxshard.sharding.options import compiler_options
from jaxshard.sharding.placement import place, shard_batch, shardings
from jaxshard.stack.matmul_dtype import set_matmul_dtype
from jaxshard.stack.pipeline.schedule import Schedule
from jaxshard.tools.summary import summary
from jaxshard.training.copies import copy_model
from jaxshard.training.filters import decay_mask, select
from jaxshard.training.flops import flops_per_step, peak_flops
from jaxshard.training.gradients import value_and_grad
from jaxshard.training.jit import jit
from jaxshard.training.offload import offload

__all__ = [
    "Blip2ForConditionalGeneration",
    "Blip2ForImageTextRetrieval",
    "Blip2Model",
    "Blip2QFormerModel",
    "Blip2VisionModel",
    "Checkpoints",
    "Completion",
    "Engine",
    "FactoredBias",
    "GPT2ForSequenceClassification",
    "GPT2ForTokenClassification",
    "GPT2LMHeadModel",
    "GPT2Model",
    "GPTBlock",
    "Gemma2ForCausalLM",
    "Gemma2ForSequenceClassification",
    "Gemma2ForTokenClassification",
    "Gemma2Model",
    "Gemma3ForCausalLM",
    "Gemma3ForConditionalGeneration",
    "Gemma3ForSequenceClassification",
    "Gemma3TextForSequenceClassification",
    "Gemma3TextModel",
    "GptOssForCausalLM",
    "GptOssForSequenceClassification",
    "GptOssForTokenClassification",
    "GptOssModel",
    "Idefics3ForConditionalGeneration",
    "InstructBlipForConditionalGeneration",
    "KVCache",
    "Layout",
    "LlamaForCausalLM",
    "LlamaForSequenceClassification",
    "LlamaForTokenClassification",
    "LlamaModel",
    "MistralForCausalLM",
    "MistralForSequenceClassification",
    "MistralForTokenClassification",
    "MistralModel",
    "MixtralForCausalLM",
    "MixtralForSequenceClassification",
    "MixtralForTokenClassification",
    "MixtralModel",
    "OPTForCausalLM",
    "OPTModel",
    "Qwen2DecoderLayer",
    "Qwen2ForCausalLM",
    "Qwen2ForSequenceClassification",
    "Qwen2ForTokenClassification",
    "Qwen2Model",
    "Qwen2MoeForCausalLM",
    "Qwen2MoeForSequenceClassification",
    "Qwen2MoeForTokenClassification",
    "Qwen2MoeModel",
    "Qwen2_5_VLForCausalLM",
    "Qwen2_5_VLForConditionalGeneration",
    "Qwen3ForCausalLM",
    "Qwen3ForSequenceClassification",
    "Qwen3ForTokenClassification",
    "Qwen3Model",
    "Qwen3MoeForCausalLM",
    "Qwen3MoeForSequenceClassification",
    "Qwen3MoeForTokenClassification",
    "Qwen3MoeModel",
    "Qwen3VLForCausalLM",
    "Qwen3VLForConditionalGeneration",
    "Qwen3VLMoeForCausalLM",
    "Qwen3VLMoeForConditionalGeneration",
    "Qwen3_5ForCausalLM",
    "Qwen3_5ForConditionalGeneration",
    "Qwen3_5ForSequenceClassification",
    "Qwen3_5ForTokenClassification",
    "Qwen3_5MoeForCausalLM",
    "Qwen3_5MoeForConditionalGeneration",
    "Qwen3_5MoeTextModel",
    "Qwen3_5TextForSequenceClassification",
    "Qwen3_5TextModel",
    "Rewards",
    "Sam2Model",
    "Sam2VideoModel",
    "Sam2VideoPredictor",
    "Sam2VisionModel",
    "SamModel",
    "SamPredictor",
    "SamVisionModel",
    "Schedule",
    "ShuffledBatches",
    "SiglipForImageClassification",
    "SiglipModel",
    "SiglipTextModel",
    "SiglipVisionModel",
    "SmolVLMForConditionalGeneration",
    "T5ForConditionalGeneration",
    "Update",
    "VisionTransformer",
    "add_lora",
    "check_output_folder",
    "checkpoint_state",
    "compiler_options",
    "copy_model",
    "decay_mask",
    "drawing",
    "enable_compilation_cache",
    "flash_attention",
    "flops_per_step",
    "from_config",
    "from_pretrained",
    "from_torch",
    "generate",
    "generate_batch",
    "hold_out",
    "jit",
    "layers",
    "load_checkpoint_state",
    "load_lora",
    "load_processor",
    "load_state_dict",
    "make_mesh",
    "merge_lora",
    "models",
    "offload",
    "pack",
    "pad_batch",
    "parse_mesh",
    "peak_flops",
    "place",
    "plan",
    "read_rows",
    "register",
    "resize_token_embeddings",
    "rollout_batch",
    "save_lora",
    "save_pretrained",
    "select",
    "set_matmul_dtype",
    "shard_batch",
    "shardings",
    "state_dict",
    "summary",
    "token_kl",
    "tokenize_chats",
    "tokenize_pairs",
    "tokenize_prompts",
    "value_and_grad",
    "without_lora",
]
