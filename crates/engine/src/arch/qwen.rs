//! Qwen2 and 2.5, which have QKV biases, and Qwen3 and its MoE variant, which have QK-norm.

use super::{Architecture, SpecBuilder, TensorRole};
use crate::{
    Result,
    activation::Activation,
    ensure,
    spec::{Moe, Sublayer},
};

pub const QWEN2: Architecture = Architecture::new("qwen2", qwen2);
pub const QWEN3: Architecture = Architecture::new("qwen3", qwen3);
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

fn qwen3_moe(builder: &mut SpecBuilder) -> Result<()> {
    let keys = builder.keys;
    let hidden_size = builder.hidden_size;
    let rope = builder.rope()?;
    let count = keys.size("expert_count", None)?;
    let top_k = keys.size("expert_used_count", None)?;
    ensure!(
        top_k <= count.min(Moe::MAX_TOP_K),
        UnsupportedModel,
        "cannot use {top_k} of {count} experts at once"
    );
    let intermediate_size = keys.size("expert_feed_forward_length", None)?;
    builder.each_layer(&mut |builder| {
        let attention = builder.qk_norm_attention(rope)?;
        let router = builder.matrix(TensorRole::Router, hidden_size, count)?;
        let mut stack = |role: TensorRole, columns, rows| {
            builder.tensors.stack(&role.name(builder.layer), [columns, rows, count])
        };
        let experts = Moe {
            count,
            top_k,
            gate: stack(TensorRole::ExpertGates, hidden_size, intermediate_size)?,
            up: stack(TensorRole::ExpertUps, hidden_size, intermediate_size)?,
            down: stack(TensorRole::ExpertDowns, intermediate_size, hidden_size)?,
            activation: Activation::Silu,
        };
        builder.pre_norm_layer(Sublayer::Attention(attention), Sublayer::Moe { router, experts })
    })
}
