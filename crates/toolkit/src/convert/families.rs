//! The table of Hugging Face model families: each one's GGUF architecture, defaults and extra metadata. It is kept
//! out of the engine, so that web pages do not download it.

use minnow_engine::{Result, arch::TensorRole, ensure, error, gguf::Array};
use serde_json::{Value, json};

use super::config::{Config, number, size};

pub struct Family {
    /// As in the `model_type` of `config.json`.
    model_types: &'static [&'static str],
    pub architecture: &'static str,
    /// The prefix that `hidden_act` must have.
    pub activation: &'static str,
    /// For keys that published checkpoints leave out.
    pub defaults: fn() -> Value,
    pub configure: fn(&mut Config) -> Result<()>,
    /// The role of `post_attention_layernorm`, which in most is the norm before the feed-forward.
    pub post_attention_norm: TensorRole,
    /// Whether its RMSNorm multiplies by `1 + weight`, as Gemma's does. GGUF stores the sum.
    pub norm_adds_one: bool,
}

const LLAMA: Family = Family {
    model_types: &["llama", "mistral"],
    architecture: "llama",
    activation: "silu",
    defaults: || json!({}),
    configure: |config| standard_rope(config).and_then(|()| sliding_window(config)),
    post_attention_norm: TensorRole::FeedForwardNorm,
    norm_adds_one: false,
};

const GEMMA2: Family = Family {
    model_types: &["gemma2"],
    architecture: "gemma2",
    activation: "gelu",
    defaults: || json!({ "tie_word_embeddings": true, "head_dim": 256, "sliding_window": 4096 }),
    configure: |config| {
        standard_rope(config)?;
        gemma(config)?;
        config.copy_numbers(&[("attn_logit_softcapping", "attn_logit_softcapping")])
    },
    post_attention_norm: TensorRole::PostAttentionNorm,
    norm_adds_one: true,
};

const FAMILIES: &[Family] = &[
    LLAMA,
    Family {
        model_types: &["smollm3"],
        architecture: "smollm3",
        defaults: || json!({ "tie_word_embeddings": true }),
        configure: standard_rope,
        ..LLAMA
    },
    Family { model_types: &["granite"], architecture: "granite", configure: granite, ..LLAMA },
    Family { model_types: &["qwen2"], architecture: "qwen2", configure: standard_rope, ..LLAMA },
    Family { model_types: &["qwen3"], architecture: "qwen3", configure: standard_rope, ..LLAMA },
    Family { model_types: &["qwen3_moe"], architecture: "qwen3moe", configure: qwen3_moe, ..LLAMA },
    Family {
        model_types: &["qwen3_5", "qwen3_5_text"],
        architecture: "qwen35",
        defaults: || json!({ "partial_rotary_factor": 0.25, "head_dim": 256 }),
        configure: qwen35,
        post_attention_norm: TensorRole::PostAttentionNorm,
        norm_adds_one: true,
        ..LLAMA
    },
    GEMMA2,
    Family {
        model_types: &["gemma3", "gemma3_text"],
        architecture: "gemma3",
        defaults: || {
            json!({
                "tie_word_embeddings": true, "head_dim": 256, "sliding_window": 4096, "num_attention_heads": 8, "num_key_value_heads": 4,
                "vocab_size": 262_208, "max_position_embeddings": 131_072, "rope_theta": 1e6, "query_pre_attn_scalar": 256,
            })
        },
        configure: gemma3,
        ..GEMMA2
    },
    Family {
        model_types: &["gemma4", "gemma4_text"],
        architecture: "gemma4",
        defaults: || json!({ "tie_word_embeddings": true, "head_dim": 256, "sliding_window": 512, "hidden_size_per_layer_input": 256 }),
        configure: gemma4,
        norm_adds_one: false,
        ..GEMMA2
    },
    Family {
        model_types: &["phi3"],
        architecture: "phi3",
        configure: |config| {
            config.convert_rope(config.dimensions.head_size, true).and_then(|()| sliding_window(config))
        },
        ..LLAMA
    },
    Family {
        model_types: &["lfm2"],
        architecture: "lfm2",
        defaults: || json!({ "tie_word_embeddings": true, "intermediate_size": 12_288, "norm_eps": 1e-5, "rope_theta": 1e6, "conv_L_cache": 3 }),
        configure: lfm2,
        ..LLAMA
    },
    Family {
        model_types: &["bert"],
        architecture: "bert",
        activation: "gelu",
        defaults: || json!({ "layer_norm_eps": 1e-12 }),
        configure: bert,
        ..LLAMA
    },
];

impl Family {
    pub fn of(model_type: &str) -> Result<&'static Self> {
        FAMILIES.iter().find(|family| family.model_types.contains(&model_type)).ok_or_else(|| {
            let known =
                FAMILIES.iter().flat_map(|family| family.model_types).copied().collect::<Vec<_>>().join(", ");
            error!(
                UnsupportedModel,
                "the model type \"{model_type}\" is not supported; Minnow converts: {known}"
            )
        })
    }
}

fn refuse(config: &Config, keys: &[&str]) -> Result<()> {
    match keys.iter().find(|key| config.json[key] == true || config.json[key] == "all") {
        Some(key) => Err(error!(UnsupportedModel, "a checkpoint with {key} cannot be converted")),
        None => Ok(()),
    }
}

fn standard_rope(config: &mut Config) -> Result<()> {
    refuse(config, &["use_sliding_window"])?;
    config.convert_rope(config.dimensions.head_size, false)
}

fn sliding_window(config: &mut Config) -> Result<()> {
    match config.json["sliding_window"] {
        Value::Null => Ok(()),
        _ => config.copy_sizes(&[("sliding_window", "attention.sliding_window")]),
    }
}

fn granite(config: &mut Config) -> Result<()> {
    standard_rope(config)?;
    for (from, to) in [
        ("attention_multiplier", "attention.scale"),
        ("embedding_multiplier", "embedding_scale"),
        ("residual_multiplier", "residual_scale"),
        ("logits_scaling", "logit_scale"),
    ] {
        config.set(to, number(&config.json, from, Some(1.0))? as f32);
    }
    Ok(())
}

fn qwen3_moe(config: &mut Config) -> Result<()> {
    standard_rope(config)?;
    ensure!(
        config.json["norm_topk_prob"] == true,
        UnsupportedModel,
        "GGUF cannot express experts without norm_topk_prob"
    );
    let count = if config.json["num_experts"].is_null() { "num_local_experts" } else { "num_experts" };
    config.copy_sizes(&[
        (count, "expert_count"),
        ("num_experts_per_tok", "expert_used_count"),
        ("moe_intermediate_size", "expert_feed_forward_length"),
    ])
}

/// The period of the layer pattern: the position, from 1, of the first layer with full attention.
fn period(config: &Config, key: &str, default: u32) -> Result<u32> {
    let stated = size(&config.json, key, Some(default))? as usize;
    let full = config.full_attention_layers(|layer| layer % stated == stated - 1);
    Ok(full.iter().position(|&is_full| is_full).unwrap_or(full.len()) as u32 + 1)
}

fn qwen35(config: &mut Config) -> Result<()> {
    config.convert_rope(config.dimensions.head_size, true)?;
    let sections = config.json["rope_parameters"]["mrope_section"].as_array();
    let section = |axis: usize| {
        sections
            .map_or([11, 11, 10, 0][axis], |list| list.get(axis).and_then(Value::as_i64).unwrap_or(0) as i32)
    };
    let sections = Array::of_i32((0..4).map(section));
    config.set("rope.dimension_sections", sections);
    config.set("full_attention_interval", period(config, "full_attention_interval", 4)?);
    let heads = size(&config.json, "linear_num_value_heads", None)?;
    let head_size = size(&config.json, "linear_value_head_dim", None)?;
    config.set("ssm.inner_size", heads.saturating_mul(head_size));
    config.copy_sizes(&[
        ("linear_conv_kernel_dim", "ssm.conv_kernel"),
        ("linear_key_head_dim", "ssm.state_size"),
        ("linear_num_key_heads", "ssm.group_count"),
        ("linear_num_value_heads", "ssm.time_step_rank"),
    ])
}

fn gemma(config: &mut Config) -> Result<()> {
    refuse(config, &["use_bidirectional_attention", "enable_moe_block"])?;
    sliding_window(config)?;
    config.copy_numbers(&[("final_logit_softcapping", "final_logit_softcapping")])
}

fn gemma3(config: &mut Config) -> Result<()> {
    standard_rope(config)?;
    gemma(config)?;
    config.set("attention.sliding_window_pattern", period(config, "sliding_window_pattern", 6)?);
    config.convert_local_rope()
}

fn gemma4(config: &mut Config) -> Result<()> {
    gemma(config)?;
    let json = config.json.clone();
    let dimensions = config.dimensions;
    let full = config.full_attention_layers(|layer| layer % 6 == 5 || layer as u32 + 1 == dimensions.layers);
    // Newer checkpoints list what differs in each layer, under its number with or without leading zeros.
    let first_full = full.iter().position(|&is_full| is_full);
    let mut overrides = json["per_layer_config"].as_object().into_iter().flatten();
    let own =
        overrides.find(|(layer, _)| layer.parse().ok() == first_full).map_or(&Value::Null, |(_, own)| own);
    let head_size = size(own, "head_dim", Some(size(&json, "global_head_dim", Some(512))?))?;
    let stated =
        if json["attention_k_eq_v"] == true { "num_global_key_value_heads" } else { "num_key_value_heads" };
    let key_heads =
        size(own, "num_key_value_heads", Some(size(&json, stated, Some(dimensions.key_value_heads))?))?;

    config.convert_rope(head_size, true)?;
    config.convert_local_rope()?;
    ["attention.key_length", "attention.value_length"].iter().for_each(|key| config.set(key, head_size));
    for key in ["attention.key_length_swa", "attention.value_length_swa", "rope.dimension_count_swa"] {
        config.set(key, dimensions.head_size);
    }
    config.set("attention.sliding_window_pattern", Array::of_bools(full.iter().map(|is_full| !is_full)));
    let heads =
        full.iter().map(|&is_full| if is_full { key_heads } else { dimensions.key_value_heads } as i32);
    config.set("attention.head_count_kv", Array::of_i32(heads));

    let count =
        |key: &str| if json[key].is_null() || json[key] == 0 { Ok(0) } else { size(&json, key, None) };
    let kv_shared_layers = count("num_kv_shared_layers")?;
    config.set("attention.shared_kv_layers", kv_shared_layers);
    config.set("embedding_length_per_layer_input", count("hidden_size_per_layer_input")?);
    let is_wide =
        |layer: u32| json["use_double_wide_mlp"] == true && layer + kv_shared_layers >= dimensions.layers;
    let hidden = (0..dimensions.layers)
        .map(|layer| (dimensions.intermediate_size << u32::from(is_wide(layer))) as i32);
    config.set("feed_forward_length", Array::of_i32(hidden));
    Ok(())
}

fn lfm2(config: &mut Config) -> Result<()> {
    standard_rope(config)?;
    config.copy_sizes(&[("conv_L_cache", "shortconv.l_cache")])?;
    let json = &config.json;
    let dimensions = config.dimensions;
    let mut hidden = size(json, "block_ff_dim", Some(dimensions.intermediate_size))?;
    if json["block_auto_adjust_ff_dim"] != false {
        let scaled = f64::from(2 * hidden / 3) * number(json, "block_ffn_dim_multiplier", Some(1.0))?;
        hidden = (scaled.min(1e9) as u32).next_multiple_of(size(json, "block_multiple_of", Some(256))?);
    }
    let full = config.full_attention_layers(|layer| {
        json["full_attn_idxs"].as_array().is_none_or(|list| list.contains(&layer.into()))
    });
    let heads = full.iter().map(|&is_full| if is_full { dimensions.key_value_heads as i32 } else { 0 });
    config.set("attention.head_count_kv", Array::of_i32(heads));
    config.set("feed_forward_length", hidden);
    Ok(())
}

fn bert(config: &mut Config) -> Result<()> {
    refuse(config, &["is_decoder"])?;
    let positions = config.json["position_embedding_type"].as_str().unwrap_or("absolute");
    ensure!(
        positions == "absolute",
        UnsupportedModel,
        "\"{positions}\" position embeddings are not supported"
    );
    config.set("attention.causal", false);
    config.set("attention.layer_norm_epsilon", config.dimensions.epsilon);
    config.set("pooling_type", 1);
    config.metadata.set("tokenizer.ggml.token_type_count", size(&config.json, "type_vocab_size", Some(2))?);
    Ok(())
}
