//! Reads a checkpoint's `config.json`.

use std::f64::consts::TAU;

use minnow_engine::{
    Result,
    arch::{self, Architecture, Dimensions},
    bail, ensure, error,
    gguf::Metadata,
    weights::MAX_SIDE,
};
use serde_json::Value;

pub struct Config {
    pub architecture: &'static Architecture,
    pub dimensions: Dimensions,
    pub ties_embeddings: bool,
    pub json: Value,
    scaling: Scaling,
}

enum Scaling {
    None,
    Linear(f64),
    /// Slow rotations are stretched by `factor`, fast ones are kept, and those between are blended.
    Banded {
        factor: f64,
        slow_turns: f64,
        fast_turns: f64,
        original_context: f64,
    },
}

fn number(json: &Value, key: &str, default: Option<f64>) -> Result<f64> {
    let found = if json[key].is_null() { default } else { json[key].as_f64() };
    found
        .filter(|&number| number > 0.0)
        .ok_or_else(|| error!(CorruptModel, "config.json needs a positive number for {key}"))
}

fn size(json: &Value, key: &str, default: Option<u32>) -> Result<u32> {
    let size = number(json, key, default.map(f64::from))?;
    ensure!(size.fract() == 0.0 && size <= MAX_SIDE as f64, CorruptModel, "config.json has {size} for {key}");
    Ok(size as u32)
}

impl Config {
    pub fn read(json: &Value) -> Result<Self> {
        let model_type = json["model_type"]
            .as_str()
            .ok_or_else(|| error!(CorruptModel, "config.json has no model_type"))?;
        let architecture = arch::for_checkpoint(model_type)?;
        let activation = json["hidden_act"].as_str().unwrap_or("silu");
        ensure!(activation == "silu", UnsupportedModel, "the activation \"{activation}\" is not supported");
        // Newer checkpoints gather the rotary settings under one key.
        let rope = if json["rope_parameters"].is_object() {
            &json["rope_parameters"]
        } else {
            &json["rope_scaling"]
        };
        let is_usual = |settings: &Value| {
            settings["rope_interleaved"] != true
                && settings["partial_rotary_factor"].as_f64().unwrap_or(1.0) == 1.0
        };
        ensure!(
            is_usual(json) && is_usual(rope),
            UnsupportedModel,
            "interleaved or partial rotary embeddings cannot be converted"
        );
        let scaling = match rope["rope_type"].as_str().or(rope["type"].as_str()) {
            None | Some("default") => Scaling::None,
            Some("linear") => Scaling::Linear(number(rope, "factor", None)?),
            Some("llama3") => Scaling::Banded {
                factor: number(rope, "factor", None)?,
                slow_turns: number(rope, "low_freq_factor", None)?,
                fast_turns: number(rope, "high_freq_factor", None)?,
                original_context: number(rope, "original_max_position_embeddings", None)?,
            },
            Some(other) => bail!(UnsupportedModel, "\"{other}\" rope scaling is not supported"),
        };
        let (width, heads) = (size(json, "hidden_size", None)?, size(json, "num_attention_heads", None)?);
        let dimensions = Dimensions {
            layers: size(json, "num_hidden_layers", None)?,
            width,
            hidden: size(json, "intermediate_size", None)?,
            heads,
            key_value_heads: size(json, "num_key_value_heads", Some(heads))?,
            head_size: size(json, "head_dim", Some(width / heads))?,
            vocabulary: size(json, "vocab_size", None)?,
            context: size(json, "max_position_embeddings", Some(2048))?,
            rope_base: number(rope, "rope_theta", Some(number(json, "rope_theta", Some(10_000.0))?))? as f32,
            epsilon: number(json, "rms_norm_eps", Some(1e-6))? as f32,
        };
        Ok(Self {
            architecture,
            dimensions,
            ties_embeddings: json["tie_word_embeddings"] == true,
            json: json.clone(),
            scaling,
        })
    }

    pub fn metadata(&self) -> Metadata {
        let mut metadata = self.dimensions.metadata(self.architecture);
        if let Scaling::Linear(factor) = self.scaling {
            metadata.set(&format!("{}.rope.scaling.type", self.architecture.name), "linear");
            metadata.set(&format!("{}.rope.scaling.factor", self.architecture.name), factor as f32);
        }
        metadata
    }

    /// What each rotary pair's frequency is divided by, where that differs between pairs.
    pub fn rope_divisors(&self) -> Result<Option<Vec<f32>>> {
        let Scaling::Banded { factor, slow_turns, fast_turns, original_context } = self.scaling else {
            return Ok(None);
        };
        ensure!(
            slow_turns < fast_turns,
            CorruptModel,
            "config.json has a low_freq_factor that is not below high_freq_factor"
        );
        let Dimensions { head_size, rope_base, .. } = self.dimensions;
        let divisor = |pair: u32| {
            let turns = original_context
                * f64::from(rope_base).powf(-2.0 * f64::from(pair) / f64::from(head_size))
                / TAU;
            let kept = ((turns - slow_turns) / (fast_turns - slow_turns)).clamp(0.0, 1.0);
            (kept + (1.0 - kept) / factor).recip() as f32
        };
        Ok(Some((0..head_size / 2).map(divisor).collect()))
    }
}
