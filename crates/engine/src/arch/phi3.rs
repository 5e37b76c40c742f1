//! Phi-3, 3.5 and 4. Their files fuse the query, key and value matrices, and the gate and up matrices.

use super::{Architecture, SpecBuilder, TensorRole};
use crate::{
    Result,
    activation::Activation,
    spec::{Linear, Sublayer},
};

pub const PHI3: Architecture = Architecture::new("phi3", describe);

fn describe(builder: &mut SpecBuilder) -> Result<()> {
    let rope = builder.rope()?;
    let mask = builder.window(0)?;
    builder.each_layer(&mut |builder| {
        let mut attention = builder.attention(Some(rope))?;
        let hidden_size = builder.hidden_size;
        let intermediate_size = builder.intermediate_size()?;
        attention.kv_cache.mask = mask;
        let [gate, up] = builder
            .tensors
            .fused(&TensorRole::Up.name(builder.layer), hidden_size, [intermediate_size; 2], 1)?
            .map(Linear::from);
        let down = builder.linear(TensorRole::Down, intermediate_size, hidden_size)?;
        let feed_forward = Sublayer::FeedForward { gate: Some(gate), up, down, activation: Activation::Silu };
        builder.pre_norm_layer(Sublayer::Attention(attention), feed_forward)
    })
}
