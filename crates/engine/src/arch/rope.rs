//! Reads a model's RoPE settings from GGUF metadata: linear scaling, YaRN, LongRoPE and frequency factors.

use core::f32::consts::TAU;

use super::{TensorRole, builder::SpecBuilder};
use crate::{
    Result, bail, ensure,
    rope::{QueryScaling, Rope, RopeAxes},
};

impl SpecBuilder<'_> {
    /// RoPE with no scaling. A `suffix` such as `_swa` selects the keys of the sliding window layers.
    pub fn unscaled_rope(&self, suffix: &str, head_size: usize, default_base: f32) -> Result<Rope> {
        let dimensions = self.keys.size(&["rope.dimension_count", suffix].concat(), Some(head_size))?;
        ensure!(
            dimensions.is_multiple_of(2) && dimensions <= head_size,
            CorruptModel,
            "cannot rotate {dimensions} dimensions of a head of {head_size}"
        );
        let freq_base = self.keys.positive(&["rope.freq_base", suffix].concat(), Some(default_base))?;
        Ok(Rope::unscaled(dimensions, !self.architecture.permutes_qk_rows, freq_base))
    }

    /// M-RoPE, which for text is plain RoPE, since every axis has the same position.
    pub fn interleaved_mrope(&mut self) -> Result<Rope> {
        let pairs_of = |axis| self.keys.layer_entry("rope.dimension_sections", axis);
        let counts = pairs_of(1)?.zip(pairs_of(2)?);
        Ok(Rope {
            axes: counts.map_or(RopeAxes::Sequence, |counts| RopeAxes::Interleaved(counts.into())),
            ..self.rope()?
        })
    }

    /// RoPE with the file's scaling, which all layers share.
    pub fn rope(&mut self) -> Result<Rope> {
        let keys = self.keys;
        let unscaled = self.unscaled_rope("", self.head_size()?, 10_000.0)?;
        let scaling_factor = keys
            .optional_positive("rope.scaling.factor")?
            .or(keys.optional_positive("rope.scale_linear")?)
            .unwrap_or(1.0);
        let original = || keys.size("rope.scaling.original_context_length", Some(self.context_length));
        let mut rope =
            Rope { attn_factor: keys.positive("rope.scaling.attn_factor", Some(1.0))?, ..unscaled };
        match keys.string("rope.scaling.type")? {
            Some("none" | "longrope") => {}
            Some("linear") | None => rope.scaling_factor = scaling_factor,
            Some("yarn") => {
                // YaRN's correction dimension: the index of the pair that makes this many turns over the
                // original context.
                let pair = |key, turns| -> Result<f32> {
                    let per_radian = original()? as f32 / (TAU * keys.positive(key, Some(turns))?);
                    Ok(unscaled.dimensions as f32 * libm::logf(per_radian)
                        / (2.0 * libm::logf(unscaled.freq_base)))
                };
                let first = libm::floorf(pair("rope.scaling.yarn_beta_fast", 32.0)?).max(0.0);
                let last = libm::ceilf(pair("rope.scaling.yarn_beta_slow", 1.0)?)
                    .min(unscaled.dimensions as f32 - 1.0);
                rope.scaling_factor = scaling_factor;
                rope.yarn_ramp = Some([first, last.max(first + 0.001)]);
                let magnitude =
                    |multiplier: f32| 1.0 + 0.1 * multiplier * libm::logf(scaling_factor.max(1.0));
                // Checkpoints call this `mscale_all_dim`.
                let divisor =
                    keys.optional_positive("rope.scaling.yarn_log_multiplier")?.map_or(1.0, magnitude);
                rope.attn_factor *= magnitude(1.0) / divisor;
            }
            Some(other) => bail!(UnsupportedModel, "\"{other}\" rope scaling is not supported"),
        }
        let original = original()?;
        if let Some(beta) = keys.optional_positive("attention.temperature_scale")? {
            ensure!(
                rope.dimensions == self.head_size()?,
                UnsupportedModel,
                "attention.temperature_scale is not supported with a partial RoPE"
            );
            rope.query_scaling = Some(QueryScaling { beta, interval: original });
        }
        let mut freq_factors =
            |role: TensorRole| self.tensors.optional_vector(&role.name(0), unscaled.dimensions / 2);
        rope.freq_factors =
            freq_factors(TensorRole::RopeFactors)?.or(freq_factors(TensorRole::ShortRopeFactors)?);
        self.long_rope = freq_factors(TensorRole::LongRopeFactors)?.map(|long| (original, long));
        Ok(rope)
    }
}
