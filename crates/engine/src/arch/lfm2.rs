//! LFM2: most layers mix by a short, gated convolution.

use super::{Architecture, Parts, Role};
use crate::{Result, spec::Body};

pub const LFM2: Architecture = Architecture::new("lfm2", describe);

fn describe(parts: &mut Parts) -> Result<()> {
    // Its name is misleading: it comes after the last layer.
    parts.output_norm = Some(Role::EmbeddingNorm);
    let (rope, reach, width) = (parts.rope()?, parts.window(0)?, parts.width);
    parts.each_layer(&mut |parts| {
        let mixer = if parts.keys.listed("attention.head_count_kv", parts.layer)? == Some(0) {
            let name = Role::ConvolutionInput.name(parts.layer);
            let [first_gate, second_gate, value] = parts.claims.joined(&name, width, [width; 3], 1)?;
            let taps = parts.taps(Role::ConvolutionTaps, "shortconv.l_cache", width)?;
            let output = parts.matrix(Role::ConvolutionOutput, width, width)?;
            Body::Convolution { first_gate, second_gate, value, taps, output }
        } else {
            let mut attention = parts.normed_attention(rope)?;
            attention.cache.reach = reach;
            Body::Attention(attention)
        };
        parts.usual_layer(mixer)
    })
}
