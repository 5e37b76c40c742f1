//! Llama and its relatives, such as Mistral, SmolLM and Granite.

use super::{Architecture, Parts};
use crate::{Result, ensure, spec::Body};

pub const LLAMA: Architecture = Architecture::new("llama", llama).interleaved();
pub const SMOLLM3: Architecture = Architecture::new("smollm3", smollm3).interleaved();
pub const GRANITE: Architecture = Architecture::new("granite", granite).interleaved();

fn llama(parts: &mut Parts) -> Result<()> {
    let experts = parts.keys.int("expert_count")?.unwrap_or(0);
    ensure!(experts == 0, UnsupportedModel, "llama models with experts are not supported");
    let (rope, reach) = (parts.rope()?, parts.window(0)?);
    parts.each_layer(&mut |parts| {
        let mut attention = parts.attention(Some(rope))?;
        attention.cache.reach = reach;
        parts.usual_layer(Body::Attention(attention))
    })
}

/// Every fourth layer has no rope.
fn smollm3(parts: &mut Parts) -> Result<()> {
    let rope = parts.rope()?;
    parts.each_layer(&mut |parts| {
        let attention = parts.attention((parts.layer % 4 != 3).then_some(rope))?;
        parts.usual_layer(Body::Attention(attention))
    })
}

/// Four constants scale the embeddings, the scores, each block's output and the logits.
fn granite(parts: &mut Parts) -> Result<()> {
    let keys = parts.keys;
    let has_rope = keys.flag("rope.scaling.finetuned")? != Some(false);
    let rope = Some(parts.rope()?).filter(|_| has_rope);
    let (score_scale, factor) = (keys.setting("attention.scale")?, keys.setting("residual_scale")?);
    parts.input.scale = keys.setting("embedding_scale")?.unwrap_or(1.0);
    parts.logit_scale = keys.setting("logit_scale")?.map_or(1.0, f32::recip);
    parts.each_layer(&mut |parts| {
        let mut attention = parts.attention(rope)?;
        attention.scores.scale = score_scale.unwrap_or(attention.scores.scale);
        let mut layer = parts.usual_layer(Body::Attention(attention))?;
        layer.blocks.iter_mut().for_each(|block| block.factor = factor.unwrap_or(1.0));
        Ok(layer)
    })
}
