"""Tiny checkpoints in the form of published ones, for llama.cpp's converter."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import tiny_tokenizers
from record_architectures import CONTEXT, FULL, LOCAL


@dataclass
class Checkpoint:
    architecture: str
    config: dict
    tokenizer: Callable[[Path], None] = tiny_tokenizers.byte_level
    # What the converter calls the published tokenizer. It knows them by a hash, which a tiny one fails.
    pre_tokenizer: str = "default"
    # As in sentence-transformers, or "rank" for a reranker.
    pooling: str | None = None
    # The sizes through sentence-transformers' Dense modules.
    dense: tuple[int, ...] = ()
    # Whether the file gets NVFP4's factors beside its matrices, which stay F32.
    has_scales: bool = False
    # The centre and spread of tensors whose names match, where the usual ones do not suit.
    spreads: dict[str, tuple[float, float]] = field(default_factory=dict)


SIZES = {"vocab_size": tiny_tokenizers.VOCABULARY, "hidden_size": 64, "num_hidden_layers": 2}
ENDS = {"pad_token_id": 3, "bos_token_id": 3, "eos_token_id": 3}
ENCODER = SIZES | {"intermediate_size": 96, "num_attention_heads": 4, "max_position_embeddings": CONTEXT}
DECODER = ENCODER | ENDS | {"num_key_value_heads": 2, "max_position_embeddings": 2048, "rope_theta": 100.0}
ONE_LABEL = {"id2label": {"0": "LABEL_0"}, "label2id": {"LABEL_0": 0}}
GEMMA_ENDS = {"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 2}
LFM2 = DECODER | {"num_hidden_layers": 3, "layer_types": ["conv", FULL, "conv"], "conv_L_cache": 3}
GRANITE = DECODER | {
    "model_type": "granitemoehybrid",
    "num_hidden_layers": 3,
    "layer_types": ["mamba", "attention", "mamba"],
    "position_embedding_type": "nope",
    "tie_word_embeddings": True,
    "attention_multiplier": 0.4,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.6,
    "logits_scaling": 2.0,
    "rms_norm_eps": 1e-5,
    "mamba_expand": 2,
    "mamba_d_conv": 4,
}
FALCON_H1 = DECODER | {
    "model_type": "falcon_h1",
    "head_dim": 32,
    "rms_norm_eps": 1e-5,
    "mamba_d_ssm": 96,
    "mamba_n_heads": 6,
    "mamba_d_head": 16,
    "mamba_d_conv": 4,
    "mamba_norm_before_gate": False,
    "attention_in_multiplier": 0.9,
    "attention_out_multiplier": 0.8,
    "key_multiplier": 0.4,
    "embedding_multiplier": 5.6,
    "lm_head_multiplier": 0.04,
    "mlp_multipliers": [0.9, 0.6],
    "ssm_in_multiplier": 1.25,
    "ssm_out_multiplier": 0.25,
    "ssm_multipliers": [0.35, 0.25, 0.18, 0.5, 0.3],
}
JAMBA = (
    ENCODER
    | GEMMA_ENDS
    | {
        "model_type": "jamba",
        "max_position_embeddings": 2048,
        "attn_layer_offset": 1,
        "attn_layer_period": 3,
        "expert_layer_offset": 1,
        "expert_layer_period": 2,
        "mamba_d_state": 16,
        "mamba_d_conv": 4,
        "mamba_expand": 2,
        "rms_norm_eps": 1e-6,
        "use_mamba_kernels": False,
    }
)

CHECKPOINTS = {
    "nomic-bert": Checkpoint(
        "NomicBertModel",
        ENCODER
        | {
            "model_type": "nomic_bert",
            "max_position_embeddings": 2048,
            "rope_parameters": {"rope_type": "default", "rope_theta": 100.0},
            "layer_norm_eps": 1e-12,
            "n_positions": 8192,
            "activation_function": "swiglu",
            "rotary_emb_fraction": 1.0,
            "rotary_emb_scale_base": None,
            "type_vocab_size": 2,
        }
        | dict.fromkeys(
            ["causal", "qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias", "prenorm", "rotary_emb_interleaved"],
            False,
        ),
        tiny_tokenizers.wordpiece,
        "jina-v2-en",
        pooling="mean",
    ),
    "gemma-embedding": Checkpoint(
        "Gemma3TextModel",
        DECODER
        | GEMMA_ENDS
        | {
            "model_type": "gemma3_text",
            # The converter leaves out the pattern, so only the sixth layer can have full attention.
            "num_hidden_layers": 6,
            "layer_types": [LOCAL] * 5 + [FULL],
            "use_bidirectional_attention": True,
            "num_attention_heads": 2,
            "num_key_value_heads": 1,
            "head_dim": 32,
            "query_pre_attn_scalar": 32,
            "sliding_window": 8,
            "rope_local_base_freq": 30.0,
        },
        tiny_tokenizers.gemma,
        pooling="mean",
        dense=(64, 160, 64),
    ),
    "lfm2-embedding": Checkpoint(
        "Lfm2BidirectionalModel",
        LFM2 | {"model_type": "lfm2", "block_ff_dim": 128, "block_multiple_of": 32},
        partial(tiny_tokenizers.byte_level, adds_bos=True),
        "lfm2",
        pooling="cls",
    ),
    "gte-qwen2": Checkpoint(
        "Qwen2ForCausalLM",
        DECODER | {"model_type": "qwen2", "is_causal": False},
        pre_tokenizer="qwen2",
        pooling="lasttoken",
    ),
    "bert-reranker": Checkpoint(
        "BertForSequenceClassification",
        ENCODER | ONE_LABEL | {"model_type": "bert"},
        tiny_tokenizers.wordpiece,
        "jina-v2-en",
        pooling="rank",
    ),
    "xlm-roberta-reranker": Checkpoint(
        "XLMRobertaForSequenceClassification",
        ENCODER
        | ONE_LABEL
        | {
            "model_type": "xlm-roberta",
            "max_position_embeddings": CONTEXT + 2,
            "type_vocab_size": 1,
            "layer_norm_eps": 1e-5,
            "bos_token_id": 0,
            "pad_token_id": 1,
            "eos_token_id": 2,
        },
        tiny_tokenizers.xlm_roberta,
        pooling="rank",
    ),
    # The converter knows it by its folder's name.
    "qwen3-reranker": Checkpoint(
        "Qwen3ForCausalLM",
        DECODER | {"model_type": "qwen3", "head_dim": 32},
        tiny_tokenizers.qwen3_reranker,
        "qwen2",
        pooling="rank",
    ),
    "qwen2-scales": Checkpoint(
        "Qwen2ForCausalLM", DECODER | {"model_type": "qwen2"}, pre_tokenizer="qwen2", has_scales=True
    ),
    "gpt2": Checkpoint(
        "GPT2LMHeadModel",
        ENDS
        | {
            "model_type": "gpt2",
            "vocab_size": tiny_tokenizers.VOCABULARY,
            "n_embd": 64,
            "n_head": 4,
            "n_layer": 2,
            "n_ctx": CONTEXT,
            "n_positions": CONTEXT,
            "activation_function": "gelu_new",
            "layer_norm_epsilon": 1e-5,
        },
        pre_tokenizer="gpt-2",
    ),
    "mistral3": Checkpoint(
        "Ministral3ForCausalLM",
        DECODER
        | {
            "model_type": "ministral3",
            "head_dim": 32,
            "tie_word_embeddings": True,
            "rope_parameters": {
                "rope_type": "yarn",
                "rope_theta": 100.0,
                "factor": 128.0,
                "original_max_position_embeddings": 16,
                "beta_fast": 32.0,
                "beta_slow": 1.0,
                "mscale": 1.0,
                "mscale_all_dim": 1.0,
                "llama_4_scaling_beta": 0.3,
            },
        },
        pre_tokenizer="tekken",
    ),
    "lfm2moe": Checkpoint(
        "Lfm2MoeForCausalLM",
        LFM2
        | {
            "model_type": "lfm2_moe",
            "num_dense_layers": 1,
            "num_experts": 6,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 32,
        },
        pre_tokenizer="lfm2",
    ),
    "mamba2": Checkpoint(
        "Mamba2ForCausalLM",
        SIZES
        | ENDS
        | {
            "model_type": "mamba2",
            "expand": 2,
            "num_heads": 8,
            "head_dim": 16,
            "n_groups": 2,
            "state_size": 32,
            "conv_kernel": 4,
            "layer_norm_epsilon": 1e-5,
        },
        pre_tokenizer="olmo",
    ),
    "granitehybrid": Checkpoint(
        "GraniteMoeHybridForCausalLM",
        GRANITE
        | {
            "mamba_n_heads": 2,
            "mamba_d_head": 64,
            "mamba_n_groups": 1,
            "mamba_d_state": 128,
            "num_local_experts": 0,
            "num_experts_per_tok": 0,
            "shared_intermediate_size": 96,
        },
        pre_tokenizer="dbrx",
    ),
    "granitehybrid-moe": Checkpoint(
        "GraniteMoeHybridForCausalLM",
        GRANITE
        | {
            "num_hidden_layers": 2,
            "layer_types": ["mamba", "attention"],
            "tie_word_embeddings": False,
            "mamba_n_heads": 4,
            "mamba_d_head": 32,
            "mamba_n_groups": 2,
            "mamba_d_state": 16,
            "intermediate_size": 32,
            "num_local_experts": 5,
            "num_experts_per_tok": 2,
            "shared_intermediate_size": 96,
        },
        pre_tokenizer="dbrx",
    ),
    "falcon-h1": Checkpoint(
        "FalconH1ForCausalLM",
        FALCON_H1 | {"mamba_rms_norm": True, "mamba_n_groups": 3, "mamba_d_state": 16},
        pre_tokenizer="falcon-h1",
    ),
    # As Falcon-H1-0.5B is.
    "falcon-h1-no-norm": Checkpoint(
        "FalconH1ForCausalLM",
        FALCON_H1 | {"mamba_rms_norm": False, "mamba_n_groups": 1, "mamba_d_state": 32},
        pre_tokenizer="falcon-h1",
    ),
    "jamba": Checkpoint(
        "JambaForCausalLM",
        JAMBA
        | {
            "num_hidden_layers": 4,
            "num_key_value_heads": 2,
            "num_experts": 4,
            "num_experts_per_tok": 2,
            "intermediate_size": 64,
            "mamba_dt_rank": 32,
        },
        tiny_tokenizers.gemma,
    ),
    # As Jamba-Reasoning-3B is.
    "jamba-dense": Checkpoint(
        "JambaForCausalLM",
        JAMBA
        | {
            "num_key_value_heads": 1,
            "num_experts": 1,
            "num_experts_per_tok": 1,
            "mamba_dt_rank": 16,
            "tie_word_embeddings": True,
        },
        tiny_tokenizers.gemma,
    ),
    "rwkv7": Checkpoint(
        "Rwkv7ForCausalLM",
        {
            "model_type": "rwkv7",
            "vocab_size": tiny_tokenizers.RWKV_VOCABULARY,
            "hidden_size": 128,
            "num_hidden_layers": 3,
            "intermediate_size": 160,
            "head_size": 64,
            "layer_norm_epsilon": 1e-5,
            "lora_rank_decay": 32,
            "lora_rank_iclr": 48,
            "lora_rank_value_residual_mix": 16,
            "lora_rank_gate": 64,
        },
        tiny_tokenizers.rwkv,
    ),
}
