//! Reads a model's rotary settings.

use core::f32::consts::TAU;

use super::{Role, parts::Parts};
use crate::{Result, bail, ensure, rope::Rope};

impl Parts<'_> {
    /// With no scaling. `ending` tells apart the keys of a second kind of layer.
    pub fn plain_rope(&self, ending: &str, head_size: usize, usual_base: f32) -> Result<Rope> {
        let dimensions = self.keys.size(&["rope.dimension_count", ending].concat(), Some(head_size))?;
        ensure!(
            dimensions.is_multiple_of(2) && dimensions <= head_size,
            CorruptModel,
            "cannot rotate {dimensions} dimensions of a head of {head_size}"
        );
        let base = self.keys.positive(&["rope.freq_base", ending].concat(), Some(usual_base))?;
        Ok(Rope::plain(dimensions, !self.architecture.interleaves_rotary_rows, base))
    }

    /// With whatever scaling the file has. Every layer shares it.
    pub fn rope(&mut self) -> Result<Rope> {
        let (keys, plain) = (self.keys, self.plain_rope("", self.head_size()?, 10_000.0)?);
        let stretch =
            keys.setting("rope.scaling.factor")?.or(keys.setting("rope.scale_linear")?).unwrap_or(1.0);
        let original = || keys.size("rope.scaling.original_context_length", Some(self.context_length));
        let mut rope = Rope { magnitude: keys.positive("rope.scaling.attn_factor", Some(1.0))?, ..plain };
        match keys.string("rope.scaling.type")? {
            Some("none" | "longrope") => {}
            Some("linear") | None => rope.stretch = stretch,
            Some("yarn") => {
                // The pair that turns so many times in the original context.
                let pair = |key, turns| -> Result<f32> {
                    let per_radian = original()? as f32 / (TAU * keys.positive(key, Some(turns))?);
                    Ok(plain.dimensions as f32 * libm::logf(per_radian) / (2.0 * libm::logf(plain.base)))
                };
                let first = libm::floorf(pair("rope.scaling.yarn_beta_fast", 32.0)?).max(0.0);
                let last =
                    libm::ceilf(pair("rope.scaling.yarn_beta_slow", 1.0)?).min(plain.dimensions as f32 - 1.0);
                (rope.stretch, rope.ramp) = (stretch, Some([first, last.max(first + 0.001)]));
                rope.magnitude *= 1.0 + 0.1 * libm::logf(stretch.max(1.0));
            }
            Some(other) => bail!(UnsupportedModel, "\"{other}\" rope scaling is not supported"),
        }
        let original = original()?;
        let mut divisors = |role: Role| self.claims.optional_vector(&role.name(0), plain.dimensions / 2);
        rope.divisors = divisors(Role::RopeDivisors)?.or(divisors(Role::ShortRopeDivisors)?);
        self.long_rope = divisors(Role::LongRopeDivisors)?.map(|long| (original, long));
        Ok(rope)
    }
}
