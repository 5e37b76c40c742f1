//! Scalar f32 helpers, written so that a loop over them auto-vectorizes.

/// 1.5 × 2²³. Adding it and then subtracting it rounds a small f32 to the nearest integer, with no call.
pub const ROUNDING_BIAS: f32 = 12_582_912.0;

/// Unlike `f32::clamp`, it never panics, and NaN gives `low`.
#[inline(always)]
pub fn clamp(x: f32, low: f32, high: f32) -> f32 {
    let x = if x > low { x } else { low };
    if x < high { x } else { high }
}

/// Zero if the denominator is nearly zero.
#[inline(always)]
pub fn safe_div(numerator: f32, denominator: f32) -> f32 {
    if denominator.abs() > 1e-30 { numerator / denominator } else { 0.0 }
}

/// The nearest finite f16 value, as an f32.
#[inline(always)]
pub fn round_to_f16(x: f32) -> f32 {
    let x = clamp(x, -65504.0, 65504.0);
    let power = f32::from_bits((x.to_bits() & 0x7f80_0000).max(0x3880_0000));
    x + power * 12288.0 - power * 12288.0
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn round_to_f16_matches_the_half_crate() {
        for bits in (0x3000_0000..0x477f_e000u32).step_by(4099) {
            for x in [f32::from_bits(bits), -f32::from_bits(bits)] {
                assert_eq!(round_to_f16(x), half::f16::from_f32(x).to_f32(), "{x}");
            }
        }
    }
}
