//! Qwen2 and 2.5, whose products have biases, and Qwen3, whose heads have norms.

use super::{Architecture, Parts, Role};
use crate::{
    Result,
    activation::Activation,
    ensure,
    spec::{Body, Experts},
};

pub const QWEN2: Architecture = Architecture::new("qwen2", qwen2);
pub const QWEN3: Architecture = Architecture::new("qwen3", qwen3);
pub const QWEN3_MOE: Architecture = Architecture::new("qwen3moe", qwen3_moe);

fn qwen2(parts: &mut Parts) -> Result<()> {
    let rope = parts.rope()?;
    parts.each_layer(&mut |parts| {
        let attention = parts.attention(Some(rope))?;
        parts.usual_layer(Body::Attention(attention))
    })
}

fn qwen3(parts: &mut Parts) -> Result<()> {
    let rope = parts.rope()?;
    parts.each_layer(&mut |parts| {
        let attention = parts.normed_attention(rope)?;
        parts.usual_layer(Body::Attention(attention))
    })
}

fn qwen3_moe(parts: &mut Parts) -> Result<()> {
    let (keys, width, rope) = (parts.keys, parts.width, parts.rope()?);
    let (count, used) = (keys.size("expert_count", None)?, keys.size("expert_used_count", None)?);
    ensure!(
        used <= count.min(Experts::MAX_USED),
        UnsupportedModel,
        "cannot use {used} of {count} experts at once"
    );
    let hidden = keys.size("expert_feed_forward_length", None)?;
    parts.each_layer(&mut |parts| {
        let (attention, router) = (parts.normed_attention(rope)?, parts.matrix(Role::Router, width, count)?);
        let mut stack =
            |role: Role, columns, rows| parts.claims.stack(&role.name(parts.layer), [columns, rows, count]);
        let experts = Experts {
            count,
            used,
            gate: stack(Role::ExpertGates, width, hidden)?,
            up: stack(Role::ExpertUps, width, hidden)?,
            down: stack(Role::ExpertDowns, hidden, width)?,
            activation: Activation::Silu,
        };
        parts.layer_of(Body::Attention(attention), Body::Experts { router, experts })
    })
}
