//! The families of encoders, which embed or rerank texts.

use minnow_engine::{Result, ensure};
use serde_json::json;

use super::{
    config::{Config, size},
    families::{Family, GEMMA3, LLAMA, refuse, standard_rope},
    heads::MEAN_POOLING,
};

pub const BERT: Family = Family {
    model_types: &["bert"],
    architecture: "bert",
    activation: "gelu",
    defaults: |_| json!({ "layer_norm_eps": 1e-12 }),
    configure: bert,
    ..LLAMA
};

pub const ROBERTA: Family = Family { model_types: &["xlm-roberta", "roberta"], configure: roberta, ..BERT };

pub const NOMIC_BERT: Family = Family {
    model_types: &["nomic_bert"],
    architecture: "nomic-bert",
    activation: "silu",
    defaults: |json| json!({ "layer_norm_eps": 1e-12, "rope_theta": json["rotary_emb_base"].as_f64().unwrap_or(1000.0) }),
    configure: nomic_bert,
    ..LLAMA
};

/// Its checkpoints have Gemma 3's `model_type`.
pub const GEMMA_EMBEDDING: Family = Family {
    architecture: "gemma-embedding",
    configure: |config| {
        config.set("pooling_type", MEAN_POOLING);
        (GEMMA3.configure)(config)
    },
    ..GEMMA3
};

/// What all of BERT's relatives have.
fn encoder(config: &mut Config) -> Result<()> {
    refuse(config, &["is_decoder"])?;
    config.use_layer_norm();
    config.set("attention.causal", false);
    config.set("pooling_type", MEAN_POOLING);
    config.metadata.set("tokenizer.ggml.token_type_count", size(&config.json, "type_vocab_size", Some(2))?);
    Ok(())
}

fn bert(config: &mut Config) -> Result<()> {
    let positions = config.json["position_embedding_type"].as_str().unwrap_or("absolute");
    ensure!(
        positions == "absolute",
        UnsupportedModel,
        "\"{positions}\" position embeddings are not supported"
    );
    config.remove_rope();
    encoder(config)
}

/// RoBERTa counts positions from one past the padding token's id. GGUF leaves out the rows before that.
fn roberta(config: &mut Config) -> Result<()> {
    let first = config.json["pad_token_id"].as_u64().unwrap_or(1).saturating_add(1);
    let context = u64::from(config.dimensions.context);
    ensure!(first < context, CorruptModel, "config.json has a pad_token_id that leaves no positions");
    config.first_position = first as usize;
    config.set("context_length", (context - first) as u32);
    bert(config)
}

fn nomic_bert(config: &mut Config) -> Result<()> {
    let json = &config.json;
    refuse(config, &["causal", "prenorm", "parallel_block", "rotary_emb_interleaved", "use_rms_norm"])?;
    ensure!(
        json["moe_every_n_layers"].as_u64().unwrap_or(0) == 0
            && json["rotary_emb_fraction"].as_f64().is_none_or(|fraction| fraction == 1.0)
            && json["rotary_emb_scale_base"].is_null(),
        UnsupportedModel,
        "a nomic_bert model with experts, or with partial or xPos rotary embeddings, cannot be converted"
    );
    // Beyond these, the checkpoint's own code scales RoPE by the length of the text.
    let trained = size(json, "max_trained_positions", Some(2048))?;
    config.set("context_length", config.dimensions.context.min(trained));
    standard_rope(config)?;
    encoder(config)
}
