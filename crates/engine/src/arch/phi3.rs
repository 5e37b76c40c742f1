//! Phi-3, 3.5 and 4. Files join the query, key and value matrices, and the gate and up matrices.

use super::{Architecture, Parts, Role};
use crate::{
    Result,
    activation::Activation,
    spec::{Body, Linear},
};

pub const PHI3: Architecture = Architecture::new("phi3", describe);

fn describe(parts: &mut Parts) -> Result<()> {
    let (rope, reach) = (parts.rope()?, parts.window(0)?);
    parts.each_layer(&mut |parts| {
        let (mut attention, width, hidden) = (parts.attention(Some(rope))?, parts.width, parts.hidden()?);
        attention.cache.reach = reach;
        let [gate, up] =
            parts.claims.joined(&Role::Up.name(parts.layer), width, [hidden; 2], 1)?.map(Linear::from);
        let down = parts.linear(Role::Down, hidden, width)?;
        let feed_forward = Body::Dense { gate: Some(gate), up, down, activation: Activation::Silu };
        parts.layer_of(Body::Attention(attention), feed_forward)
    })
}
