//! Qwen2 and 2.5, which have QKV biases, and Qwen3 and its MoE and vision variants, which have QK-norm.

use super::{Architecture, SpecBuilder};
use crate::{Result, spec::Sublayer};

pub const QWEN2: Architecture = Architecture::new("qwen2", qwen2);
pub const QWEN3: Architecture = Architecture::new("qwen3", qwen3);
pub const QWEN3_VL: Architecture = Architecture::new("qwen3vl", qwen3_vl);
pub const QWEN3_MOE: Architecture = Architecture::new("qwen3moe", qwen3_moe);

fn qwen2(builder: &mut SpecBuilder) -> Result<()> {
    let rope = builder.rope()?;
    builder.each_layer(&mut |builder| {
        let attention = builder.attention(Some(rope))?;
        builder.swiglu_layer(Sublayer::Attention(attention))
    })
}

fn qwen3(builder: &mut SpecBuilder) -> Result<()> {
    let rope = builder.rope()?;
    builder.each_layer(&mut |builder| {
        let attention = builder.qk_norm_attention(rope)?;
        builder.swiglu_layer(Sublayer::Attention(attention))
    })
}

fn qwen3_vl(builder: &mut SpecBuilder) -> Result<()> {
    builder.deepstack_layers = builder.keys.int("n_deepstack_layers")?.unwrap_or(0).min(builder.layer_count);
    let rope = builder.interleaved_mrope()?;
    builder.each_layer(&mut |builder| {
        let attention = builder.qk_norm_attention(rope)?;
        builder.swiglu_layer(Sublayer::Attention(attention))
    })
}

fn qwen3_moe(builder: &mut SpecBuilder) -> Result<()> {
    let rope = builder.rope()?;
    builder.each_layer(&mut |builder| {
        let attention = builder.qk_norm_attention(rope)?;
        let feed_forward = builder.moe_or_mlp("expert_feed_forward_length", true)?;
        builder.pre_norm_layer(Sublayer::Attention(attention), feed_forward)
    })
}
