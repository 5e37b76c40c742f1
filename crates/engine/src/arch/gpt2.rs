//! GPT-2: learned positions, LayerNorm before each sublayer, and an MLP with no gate.

use super::{Architecture, SpecBuilder};
use crate::{Result, spec::Sublayer};

pub const GPT2: Architecture = Architecture::new("gpt2", describe);

fn describe(builder: &mut SpecBuilder) -> Result<()> {
    builder.uses_layer_norm = true;
    builder.add_learned_positions()?;
    builder.each_layer(&mut |builder| {
        let attention = builder.attention(None)?;
        let feed_forward = builder.gelu_mlp()?;
        builder.pre_norm_layer(Sublayer::Attention(attention), feed_forward)
    })
}
