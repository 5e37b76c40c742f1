//! Turns a checkpoint's RoPE settings into GGUF metadata and frequency factors (a divisor for each pair's
//! frequency). It covers linear, YaRN, Llama 3, proportional and LongRoPE scaling.

use std::f64::consts::TAU;

use minnow_engine::{Result, arch::TensorRole, bail, ensure, error};
use serde_json::Value;

use super::config::{Config, number, size};

/// A divisor so large that its pair of dimensions does not rotate.
const NO_ROTATION: f32 = 1e30;

impl Config {
    /// The RoPE settings of the layers with full attention. Newer checkpoints gather them under one key.
    fn rope_settings(&self) -> Value {
        let gathered = &self.json["rope_parameters"];
        let mut settings = self.json.clone();
        for source in [&self.json["rope_scaling"], gathered, &gathered["full_attention"]] {
            source.as_object().into_iter().flatten().for_each(|(key, value)| settings[key] = value.clone());
        }
        settings
    }

    /// `allows_partial`: whether the family's code obeys `partial_rotary_factor`.
    pub fn convert_rope(&mut self, head_size: u32, allows_partial: bool) -> Result<()> {
        let rope = &self.rope_settings();
        let base = number(rope, "rope_theta", Some(10_000.0))?;
        let fraction = number(rope, "partial_rotary_factor", Some(1.0))?;
        ensure!(
            rope["rope_interleaved"] != true && (fraction == 1.0 || (allows_partial && fraction < 1.0)),
            UnsupportedModel,
            "interleaved or partial rotary embeddings cannot be converted"
        );
        let kind = rope["rope_type"].as_str().or(rope["type"].as_str());
        let rotated = (f64::from(head_size) * fraction) as u32;
        self.set("rope.freq_base", base as f32);
        self.set("rope.dimension_count", if kind == Some("proportional") { head_size } else { rotated });
        let original = || size(rope, "original_max_position_embeddings", None);
        match kind {
            None | Some("default") => {}
            Some(kind @ ("linear" | "yarn")) => {
                self.set("rope.scaling.type", kind);
                self.set("rope.scaling.factor", number(rope, "factor", None)? as f32);
                if kind == "yarn" {
                    let unusual = ["attention_factor", "mscale", "beta_fast", "beta_slow", "truncate"];
                    if let Some(key) = unusual.iter().find(|key| !rope[key].is_null()) {
                        bail!(UnsupportedModel, "yarn rope scaling with its own {key} is not supported");
                    }
                    self.set("rope.scaling.original_context_length", original()?);
                }
            }
            Some("llama3") => {
                self.derived_tensors.push((TensorRole::RopeFactors, llama3_divisors(rope, base, rotated)?))
            }
            Some("proportional") => {
                let factor = number(rope, "factor", Some(1.0))? as f32;
                let divisors =
                    (0..head_size / 2).map(|pair| if pair < rotated / 2 { factor } else { NO_ROTATION });
                self.derived_tensors.push((TensorRole::RopeFactors, divisors.collect()));
            }
            Some("longrope" | "su") => {
                let original = f64::from(original()?);
                let growth = number(rope, "factor", Some(f64::from(self.dimensions.context) / original))?;
                let magnitude = (1.0 + growth.max(1.0).ln() / original.ln()).sqrt();
                self.set("rope.scaling.original_context_length", original as u32);
                self.set(
                    "rope.scaling.attn_factor",
                    number(rope, "attention_factor", Some(magnitude))? as f32,
                );
                for (role, key) in [
                    (TensorRole::LongRopeFactors, "long_factor"),
                    (TensorRole::ShortRopeFactors, "short_factor"),
                ] {
                    let divisors = rope[key]
                        .as_array()
                        .and_then(|list| list.iter().map(|x| Some(x.as_f64()? as f32)).collect());
                    self.derived_tensors.push((
                        role,
                        divisors.ok_or_else(|| {
                            error!(CorruptModel, "config.json needs a list of numbers for {key}")
                        })?,
                    ));
                }
            }
            Some(other) => bail!(UnsupportedModel, "\"{other}\" rope scaling is not supported"),
        }
        Ok(())
    }

    /// The RoPE base of the sliding window layers.
    pub fn convert_local_rope(&mut self) -> Result<()> {
        let local = &self.json["rope_parameters"]["sliding_attention"];
        ensure!(
            local["rope_type"].as_str().is_none_or(|kind| kind == "default")
                && local["partial_rotary_factor"].as_f64().is_none_or(|fraction| fraction == 1.0),
            UnsupportedModel,
            "scaled or partial rotary embeddings in layers with a window cannot be converted"
        );
        let base =
            number(local, "rope_theta", Some(number(&self.json, "rope_local_base_freq", Some(10_000.0))?))?;
        self.set("rope.freq_base_swa", base as f32);
        Ok(())
    }
}

/// Llama 3's RoPE scaling: low frequencies are divided by the factor, high ones are kept, and those between are
/// interpolated.
fn llama3_divisors(rope: &Value, base: f64, dimensions: u32) -> Result<Vec<f32>> {
    let factor = number(rope, "factor", None)?;
    let original = number(rope, "original_max_position_embeddings", None)?;
    let slow_turns = number(rope, "low_freq_factor", None)?;
    let fast_turns = number(rope, "high_freq_factor", None)?;
    ensure!(
        slow_turns < fast_turns,
        CorruptModel,
        "config.json has a low_freq_factor that is not below high_freq_factor"
    );
    let divisor = |pair: u32| {
        let turns = original * base.powf(-2.0 * f64::from(pair) / f64::from(dimensions)) / TAU;
        let kept = ((turns - slow_turns) / (fast_turns - slow_turns)).clamp(0.0, 1.0);
        (kept + (1.0 - kept) / factor).recip() as f32
    };
    Ok((0..dimensions / 2).map(divisor).collect())
}
