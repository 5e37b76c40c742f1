//! LFM2, a hybrid model: most layers have a gated short convolution in place of attention. In its
//! MoE variant, all but the first few layers have experts.

use super::{Architecture, SpecBuilder, TensorRole};
use crate::{Result, spec::Sublayer};

pub const LFM2: Architecture = Architecture::new("lfm2", describe);
pub const LFM2_MOE: Architecture = Architecture::new("lfm2moe", describe);

fn describe(builder: &mut SpecBuilder) -> Result<()> {
    // Despite its name, this tensor is the final norm.
    builder.output_norm = Some(TensorRole::EmbeddingNorm);
    let rope = builder.rope()?;
    let mask = builder.window(0)?;
    let hidden_size = builder.hidden_size;
    builder.each_layer(&mut |builder| {
        let mixer = if builder.is_recurrent_layer()? {
            let name = TensorRole::ShortConvInput.name(builder.layer);
            let [input_gate, output_gate, value] =
                builder.tensors.fused(&name, hidden_size, [hidden_size; 3], 1)?;
            let conv = builder.conv(TensorRole::ShortConvWeight, "shortconv.l_cache", hidden_size)?;
            let output = builder.matrix(TensorRole::ShortConvOutput, hidden_size, hidden_size)?;
            Sublayer::ShortConv { input_gate, output_gate, value, conv, output }
        } else {
            let mut attention = builder.qk_norm_attention(rope)?;
            attention.kv_cache.mask = mask;
            Sublayer::Attention(attention)
        };
        let feed_forward = builder.moe_or_mlp("expert_feed_forward_length", true)?;
        builder.pre_norm_layer(mixer, feed_forward)
    })
}
