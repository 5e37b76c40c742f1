//! Llama and its relatives, such as Mistral, SmolLM and Granite.

use super::{Architecture, SpecBuilder, mamba::mamba2_mixer};
use crate::{Result, ensure, spec::Sublayer};

pub const LLAMA: Architecture = Architecture::new("llama", llama).with_permuted_qk();
pub const MISTRAL3: Architecture = Architecture::new("mistral3", llama).with_permuted_qk();
pub const SMOLLM3: Architecture = Architecture::new("smollm3", smollm3).with_permuted_qk();
pub const GRANITE: Architecture = Architecture::new("granite", granite).with_permuted_qk();
pub const GRANITE_HYBRID: Architecture = Architecture::new("granitehybrid", granite).with_permuted_qk();

fn llama(builder: &mut SpecBuilder) -> Result<()> {
    let experts = builder.keys.int("expert_count")?.unwrap_or(0);
    let name = builder.architecture.name;
    ensure!(experts == 0, UnsupportedModel, "{name} models with experts are not supported");
    let rope = builder.rope()?;
    let mask = builder.window(0)?;
    builder.each_layer(&mut |builder| {
        let mut attention = builder.attention(Some(rope))?;
        attention.kv_cache.mask = mask;
        builder.swiglu_layer(Sublayer::Attention(attention))
    })
}

/// Every fourth layer has no RoPE (NoPE).
fn smollm3(builder: &mut SpecBuilder) -> Result<()> {
    let rope = builder.rope()?;
    builder.each_layer(&mut |builder| {
        let attention = builder.attention((builder.layer % 4 != 3).then_some(rope))?;
        builder.swiglu_layer(Sublayer::Attention(attention))
    })
}

/// Llama with four multipliers: for the embeddings, the attention scores, each residual block's output, and
/// the logits. The hybrid has Mamba-2 in most layers, and its larger sizes have experts.
fn granite(builder: &mut SpecBuilder) -> Result<()> {
    let keys = builder.keys;
    let has_rope = keys.flag("rope.scaling.finetuned")? != Some(false);
    let rope = Some(builder.rope()?).filter(|_| has_rope);
    let score_scale = keys.optional_positive("attention.scale")?;
    let residual_scale = keys.optional_positive("residual_scale")?;
    builder.input.scale = keys.optional_positive("embedding_scale")?.unwrap_or(1.0);
    builder.logit_scale = keys.optional_positive("logit_scale")?.map_or(1.0, f32::recip);
    builder.each_layer(&mut |builder| {
        let mixer = if builder.is_recurrent_layer()? {
            mamba2_mixer(builder)?
        } else {
            let mut attention = builder.attention(rope)?;
            attention.scores.scale = score_scale.unwrap_or(attention.scores.scale);
            Sublayer::Attention(attention)
        };
        let feed_forward = builder.moe_or_mlp("feed_forward_length", true)?;
        let mut layer = builder.pre_norm_layer(mixer, feed_forward)?;
        layer.blocks[1].parallel = builder.shared_expert()?;
        layer.blocks.iter_mut().for_each(|block| block.residual_scale = residual_scale.unwrap_or(1.0));
        Ok(layer)
    })
}
