//! Qwen3.5, a hybrid model: three Gated DeltaNet layers, and then one of gated attention.

use alloc::{format, vec};

use super::{Architecture, SpecBuilder, TensorRole};
use crate::{
    Result,
    activation::Activation,
    ensure,
    rope::Rope,
    spec::{Attention, DeltaRule, GatedDeltaNet, Layer, Linear, Sublayer},
};

pub const QWEN35: Architecture = Architecture::new("qwen35", describe);

/// The GPU keeps a head's state in its threads' registers.
const MAX_STATE_SIZE: usize = 256;

fn describe(builder: &mut SpecBuilder) -> Result<()> {
    let keys = builder.keys;
    // The last layers do multi-token prediction (MTP), for speculative decoding. They are not run.
    let mtp_layers = keys.int("nextn_predict_layers")?.unwrap_or(0);
    ensure!(
        mtp_layers < builder.layer_count.min(16),
        CorruptModel,
        "metadata nextn_predict_layers cannot be {mtp_layers}"
    );
    builder.layer_count -= mtp_layers;
    (0..mtp_layers)
        .for_each(|extra| builder.tensors.ignore(&format!("blk.{}.", builder.layer_count + extra)));

    let rope = builder.interleaved_mrope()?;
    let interval = keys.size("full_attention_interval", Some(4))?;
    builder.each_layer(&mut |builder| {
        let is_recurrent = keys.layer_entry("attention.recurrent_layers", builder.layer)?;
        let mixer = match is_recurrent.map_or(builder.layer % interval != interval - 1, |flag| flag != 0) {
            true => Sublayer::GatedDeltaNet(gated_delta_net(builder)?),
            false => Sublayer::Attention(attention(builder, rope)?),
        };
        let feed_forward = builder.gated_mlp(Activation::Silu)?;
        let blocks = vec![
            builder.block(TensorRole::AttentionNorm, mixer)?,
            builder.block(TensorRole::PostAttentionNorm, feed_forward)?,
        ];
        Ok(Layer { blocks, scale: None })
    })
}

fn attention(builder: &mut SpecBuilder, rope: Rope) -> Result<Attention> {
    let heads = builder.heads(builder.head_size()?)?;
    let [query, gate] = builder.tensors.fused(
        &TensorRole::Query.name(builder.layer),
        builder.hidden_size,
        [heads.size; 2],
        heads.query,
    )?;
    let kv = builder.own_kv(heads)?;
    let attention = builder.attention_with(heads, query.into(), kv, Some(rope))?;
    builder.with_qk_norm(Attention { gate: Some(gate), ..attention })
}

fn gated_delta_net(builder: &mut SpecBuilder) -> Result<GatedDeltaNet> {
    let keys = builder.keys;
    let hidden_size = builder.hidden_size;
    let key_heads = keys.size("ssm.group_count", None)?;
    let value_heads = keys.size("ssm.time_step_rank", None)?;
    let size = keys.size("ssm.state_size", None)?;
    ensure!(
        size.is_multiple_of(DeltaRule::HEAD_SIZE_MULTIPLE)
            && size <= MAX_STATE_SIZE
            && value_heads.is_multiple_of(key_heads),
        UnsupportedModel,
        "a recurrence with {key_heads} key heads and {value_heads} value heads of {size} is not supported"
    );
    let qkv = size.saturating_mul(2 * key_heads + value_heads);
    let values = size.saturating_mul(value_heads);
    let conv = builder.conv(TensorRole::SsmConv, "ssm.conv_kernel", qkv)?;
    // Newer files fuse each of these pairs of projections.
    let mut pair = |fused: TensorRole, [first, second]: [TensorRole; 2], rows: [usize; 2]| match builder
        .has(fused)
    {
        true => builder.tensors.fused(&fused.name(builder.layer), hidden_size, rows, 1),
        false => {
            Ok([builder.matrix(first, hidden_size, rows[0])?, builder.matrix(second, hidden_size, rows[1])?])
        }
    };
    let [qkv, gate] = pair(
        TensorRole::DeltaNetQkvGate,
        [TensorRole::QueryKeyValue, TensorRole::DeltaNetGate],
        [qkv, values],
    )?;
    let [beta, decay] = pair(
        TensorRole::DeltaNetBetaDecay,
        [TensorRole::DeltaNetBeta, TensorRole::DeltaNetDecay],
        [value_heads; 2],
    )?;
    Ok(GatedDeltaNet {
        qkv,
        conv,
        decay: Linear {
            weight: decay,
            bias: Some(builder.vector(TensorRole::SsmTimeStepBias, value_heads)?),
        },
        beta,
        rule: DeltaRule {
            key_heads,
            value_heads,
            head_size: size,
            decay_rates: builder.vector(TensorRole::SsmA, value_heads)?,
        },
        norm: builder.norm(TensorRole::SsmNorm, size)?,
        gate,
        output: builder.matrix(TensorRole::SsmOutput, values, hidden_size)?,
    })
}
