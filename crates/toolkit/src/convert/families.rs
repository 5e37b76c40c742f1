//! The table of Hugging Face model families: each one's GGUF architecture, defaults and extra metadata. It is kept
//! out of the engine, so that web pages do not download it.

use minnow_engine::{
    Result,
    arch::{Dimensions, TensorRole},
    ensure, error,
    gguf::Array,
};
use serde_json::{Value, json};

use super::{
    config::{Config, number, size},
    encoders::{BERT, GEMMA_EMBEDDING, NOMIC_BERT, ROBERTA},
};

pub struct Family {
    /// As in the `model_type` of `config.json`.
    pub model_types: &'static [&'static str],
    pub architecture: &'static str,
    /// The prefix that `hidden_act` must have.
    pub activation: &'static str,
    /// For keys that published checkpoints leave out, or have under other names. It is given `config.json`.
    pub defaults: fn(&Value) -> Value,
    pub configure: fn(&mut Config) -> Result<()>,
    /// Its own names for a layer's tensors, which come before [`TensorRole::of_checkpoint_tensor`].
    pub tensor_names: &'static [(&'static str, TensorRole)],
    /// Whether its RMSNorm multiplies by `1 + weight`, as Gemma's does. GGUF stores the sum.
    pub norm_adds_one: bool,
}

pub const LLAMA: Family = Family {
    model_types: &["llama", "mistral"],
    architecture: "llama",
    activation: "silu",
    defaults: |_| json!({}),
    configure: |config| standard_rope(config).and_then(|()| sliding_window(config)),
    tensor_names: &[],
    norm_adds_one: false,
};

const GEMMA2: Family = Family {
    model_types: &["gemma2"],
    architecture: "gemma2",
    activation: "gelu",
    defaults: |_| json!({ "tie_word_embeddings": true, "head_dim": 256, "sliding_window": 4096 }),
    configure: gemma2,
    tensor_names: &[("post_attention_layernorm", TensorRole::PostAttentionNorm)],
    norm_adds_one: true,
};

pub const GEMMA3: Family = Family {
    model_types: &["gemma3", "gemma3_text"],
    architecture: "gemma3",
    defaults: |_| {
        json!({
            "tie_word_embeddings": true, "head_dim": 256, "sliding_window": 4096, "num_attention_heads": 8, "num_key_value_heads": 4,
            "vocab_size": 262_208, "max_position_embeddings": 131_072, "rope_theta": 1e6, "query_pre_attn_scalar": 256,
        })
    },
    configure: gemma3,
    ..GEMMA2
};

pub const SMOLVLM: Family = Family {
    model_types: &["idefics3", "smolvlm"],
    configure: |config| {
        let inner = &config.json["text_config"]["model_type"];
        ensure!(
            inner.is_null() || inner == "llama",
            UnsupportedModel,
            "the text model {inner} is not supported"
        );
        standard_rope(config)
    },
    defaults: |_| json!({ "num_attention_heads": 32 }),
    ..LLAMA
};

const FAMILIES: &[Family] = &[
    LLAMA,
    SMOLVLM,
    Family {
        model_types: &["smollm3"],
        architecture: "smollm3",
        defaults: |_| json!({ "tie_word_embeddings": true }),
        configure: smollm3,
        ..LLAMA
    },
    Family {
        model_types: &["ministral3", "mistral3"],
        architecture: "mistral3",
        defaults: |_| json!({ "rms_norm_eps": 1e-5, "head_dim": 128 }),
        configure: mistral3,
        ..LLAMA
    },
    Family { model_types: &["granite"], architecture: "granite", configure: granite, ..LLAMA },
    Family { model_types: &["qwen2"], architecture: "qwen2", configure: standard_rope, ..LLAMA },
    Family { model_types: &["qwen3"], architecture: "qwen3", configure: standard_rope, ..LLAMA },
    Family { model_types: &["qwen3_moe"], architecture: "qwen3moe", configure: qwen3_moe, ..LLAMA },
    Family {
        model_types: &["qwen3_5", "qwen3_5_text"],
        architecture: "qwen35",
        defaults: |_| json!({ "partial_rotary_factor": 0.25, "head_dim": 256 }),
        configure: qwen35,
        tensor_names: &[("post_attention_layernorm", TensorRole::PostAttentionNorm)],
        norm_adds_one: true,
        ..LLAMA
    },
    GEMMA2,
    GEMMA3,
    Family {
        model_types: &["gemma4", "gemma4_text"],
        architecture: "gemma4",
        defaults: |_| json!({ "tie_word_embeddings": true, "head_dim": 256, "sliding_window": 512, "hidden_size_per_layer_input": 256 }),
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
        defaults: |_| json!({ "tie_word_embeddings": true, "intermediate_size": 12_288, "norm_eps": 1e-5, "rope_theta": 1e6, "conv_L_cache": 3 }),
        configure: lfm2,
        ..LLAMA
    },
    Family {
        model_types: &["lfm2_moe"],
        architecture: "lfm2moe",
        defaults: |_| json!({ "tie_word_embeddings": true, "norm_eps": 1e-5, "rope_theta": 1e6, "conv_L_cache": 3 }),
        configure: lfm2_moe,
        ..LLAMA
    },
    Family {
        model_types: &["gpt2"],
        architecture: "gpt2",
        activation: "gelu",
        defaults: |json| {
            let four_times = json["n_embd"].as_u64().map(|size| size.saturating_mul(4));
            json!({ "tie_word_embeddings": true, "intermediate_size": four_times, "layer_norm_eps": 1e-5 })
        },
        configure: gpt2,
        ..LLAMA
    },
    Family {
        model_types: &["mamba2"],
        architecture: "mamba2",
        // It has no attention and no MLP, and `mamba2` removes their keys.
        defaults: |_| json!({ "num_attention_heads": 1, "intermediate_size": 1, "max_position_embeddings": 1 << 20, "layer_norm_eps": 1e-5, "expand": 2, "head_dim": 64, "n_groups": 8, "state_size": 128, "conv_kernel": 4 }),
        configure: mamba2,
        tensor_names: &[("norm", TensorRole::AttentionNorm)],
        ..LLAMA
    },
    BERT,
    ROBERTA,
    NOMIC_BERT,
];

impl Family {
    /// `json` is `config.json`.
    pub fn of(json: &Value) -> Result<&'static Self> {
        let model_type = json["model_type"]
            .as_str()
            .ok_or_else(|| error!(CorruptModel, "config.json has no model_type"))?;
        if GEMMA3.model_types.contains(&model_type) && json["use_bidirectional_attention"] == true {
            return Ok(&GEMMA_EMBEDDING);
        }
        FAMILIES.iter().find(|family| family.model_types.contains(&model_type)).ok_or_else(|| {
            let known =
                FAMILIES.iter().flat_map(|family| family.model_types).copied().collect::<Vec<_>>().join(", ");
            error!(
                UnsupportedModel,
                "the model type \"{model_type}\" is not supported; Minnow converts: {known}, whisper"
            )
        })
    }
}

pub fn refuse(config: &Config, keys: &[&str]) -> Result<()> {
    match keys.iter().find(|key| config.json[key] == true || config.json[key] == "all") {
        Some(key) => Err(error!(UnsupportedModel, "a checkpoint with {key} cannot be converted")),
        None => Ok(()),
    }
}

pub fn standard_rope(config: &mut Config) -> Result<()> {
    refuse(config, &["use_sliding_window"])?;
    config.convert_rope(config.dimensions.head_size, false)
}

fn sliding_window(config: &mut Config) -> Result<()> {
    match config.json["sliding_window"] {
        Value::Null => Ok(()),
        _ => config.copy_sizes(&[("sliding_window", "attention.sliding_window")]),
    }
}

fn smollm3(config: &mut Config) -> Result<()> {
    config.expect_in_layers("no_rope_layers", |layer| u8::from(layer % 4 != 3).into())?;
    standard_rope(config)
}

fn mistral3(config: &mut Config) -> Result<()> {
    let inner = &config.json["model_type"];
    ensure!(
        inner == "ministral3" || inner == "mistral",
        UnsupportedModel,
        "the text model {inner} is not supported"
    );
    ensure!(
        config.json["sliding_window"].is_null(),
        UnsupportedModel,
        "a checkpoint with sliding_window cannot be converted"
    );
    // Other architectures have no keys for these.
    let mut take = |key: &str| config.json["rope_parameters"].as_object_mut()?.remove(key)?.as_f64();
    let mscale = take("mscale");
    let settings = [
        ("attention.temperature_scale", take("llama_4_scaling_beta")),
        ("rope.scaling.yarn_beta_fast", take("beta_fast")),
        ("rope.scaling.yarn_beta_slow", take("beta_slow")),
        ("rope.scaling.yarn_log_multiplier", mscale.and(take("mscale_all_dim"))),
    ];
    ensure!(
        mscale.is_none_or(|mscale| mscale == 1.0),
        UnsupportedModel,
        "GGUF cannot express an mscale other than 1"
    );
    for (key, value) in settings {
        if let Some(value) = value {
            config.set(key, value as f32);
        }
    }
    standard_rope(config)
}

fn gpt2(config: &mut Config) -> Result<()> {
    refuse(config, &["scale_attn_by_inverse_layer_idx", "add_cross_attention"])?;
    ensure!(
        config.json["scale_attn_weights"] != false,
        UnsupportedModel,
        "a checkpoint without scale_attn_weights cannot be converted"
    );
    config.use_layer_norm();
    config.remove_rope();
    Ok(())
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

/// Refuses `layer_types` other than full attention at the end of each period, and `kind` elsewhere.
fn expect_period(config: &mut Config, period: u32, kind: &str) -> Result<()> {
    config.expect_in_layers("layer_types", |layer| {
        if (layer + 1) % period == 0 { "full_attention" } else { kind }.into()
    })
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
    let period = period(config, "full_attention_interval", 4)?;
    expect_period(config, period, "linear_attention")?;
    config.set("full_attention_interval", period);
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
    refuse(config, &["enable_moe_block"])?;
    sliding_window(config)?;
    config.copy_numbers(&[("final_logit_softcapping", "final_logit_softcapping")])
}

/// GGUF has no key for the scale of Gemma's scores, and knows the 27B model's by its number of layers.
fn expect_score_scale(config: &Config, layers_of_27b: u32) -> Result<()> {
    let Dimensions { layers, hidden_size, heads, head_size, .. } = config.dimensions;
    let implied = if layers == layers_of_27b { hidden_size / heads } else { head_size };
    ensure!(
        config.json["query_pre_attn_scalar"].as_f64().is_none_or(|stated| stated == f64::from(implied)),
        UnsupportedModel,
        "GGUF cannot express a query_pre_attn_scalar other than {implied}"
    );
    Ok(())
}

fn gemma2(config: &mut Config) -> Result<()> {
    standard_rope(config)?;
    gemma(config)?;
    expect_score_scale(config, 46)?;
    expect_period(config, 2, "sliding_attention")?;
    config.copy_numbers(&[("attn_logit_softcapping", "attn_logit_softcapping")])
}

fn gemma3(config: &mut Config) -> Result<()> {
    standard_rope(config)?;
    gemma(config)?;
    expect_score_scale(config, 62)?;
    let period = period(config, "sliding_window_pattern", 6)?;
    expect_period(config, period, "sliding_attention")?;
    config.set("attention.sliding_window_pattern", period);
    config.convert_local_rope()
}

fn gemma4(config: &mut Config) -> Result<()> {
    refuse(config, &["use_bidirectional_attention"])?;
    gemma(config)?;
    let json = config.json.clone();
    let dimensions = config.dimensions;
    let full = config.full_attention_layers(|layer| layer % 6 == 5 || layer as u32 + 1 == dimensions.layers);
    config.expect_in_layers("layer_types", |layer| {
        if full[layer as usize] { "full_attention" } else { "sliding_attention" }.into()
    })?;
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
    short_convolutions(config)?;
    if config.class().contains("Bidirectional") {
        config.set("attention.causal", false);
    }
    let json = &config.json;
    let dimensions = config.dimensions;
    let mut hidden = size(json, "block_ff_dim", Some(dimensions.intermediate_size))?;
    if json["block_auto_adjust_ff_dim"] != false {
        let scaled = f64::from(2 * hidden / 3) * number(json, "block_ffn_dim_multiplier", Some(1.0))?;
        hidden = (scaled.min(1e9) as u32).next_multiple_of(size(json, "block_multiple_of", Some(256))?);
    }
    config.set("feed_forward_length", hidden);
    Ok(())
}

fn short_convolutions(config: &mut Config) -> Result<()> {
    refuse(config, &["conv_bias"])?;
    standard_rope(config)?;
    let full = config.full_attention_layers(|layer| {
        config.json["full_attn_idxs"].as_array().is_none_or(|list| list.contains(&layer.into()))
    });
    config.expect_in_layers("layer_types", |layer| {
        if full[layer as usize] { "full_attention" } else { "conv" }.into()
    })?;
    let heads =
        full.iter().map(|&is_full| if is_full { config.dimensions.key_value_heads as i32 } else { 0 });
    config.set("attention.head_count_kv", Array::of_i32(heads));
    config.copy_sizes(&[("conv_L_cache", "shortconv.l_cache")])
}

fn lfm2_moe(config: &mut Config) -> Result<()> {
    short_convolutions(config)?;
    ensure!(
        config.json["norm_topk_prob"] != false
            && number(&config.json, "routed_scaling_factor", Some(1.0))? == 1.0,
        UnsupportedModel,
        "GGUF cannot express experts without norm_topk_prob, or with a routed_scaling_factor"
    );
    // The sigmoid.
    config.set("expert_gating_func", 2);
    config.copy_sizes(&[
        ("num_dense_layers", "leading_dense_block_count"),
        ("num_experts", "expert_count"),
        ("num_experts_per_tok", "expert_used_count"),
        ("moe_intermediate_size", "expert_feed_forward_length"),
    ])
}

fn mamba2(config: &mut Config) -> Result<()> {
    refuse(config, &["use_bias"])?;
    let limits = &config.json["time_step_limit"];
    ensure!(
        limits[0].as_f64().is_none_or(|least| least == 0.0) && !limits[1].is_number(),
        UnsupportedModel,
        "GGUF cannot express a time_step_limit"
    );
    config.expect_in_layers("layer_types", |_| "linear_attention".into())?;
    config.remove_rope();
    config.remove(&["attention.head_count_kv", "attention.key_length", "attention.value_length"]);
    // llama.cpp requires these two.
    ["attention.head_count", "feed_forward_length"].iter().for_each(|key| config.set(key, 0));
    let channels = size(&config.json, "expand", None)?.saturating_mul(config.dimensions.hidden_size);
    config.set("ssm.inner_size", channels);
    config.set("ssm.time_step_rank", channels / config.dimensions.head_size);
    config.copy_sizes(&[
        ("conv_kernel", "ssm.conv_kernel"),
        ("state_size", "ssm.state_size"),
        ("n_groups", "ssm.group_count"),
    ])
}
