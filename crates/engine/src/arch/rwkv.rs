//! RWKV-7, a recurrent network with no attention: each layer mixes over time, and then over channels.

use alloc::vec;

use super::{Architecture, SpecBuilder, TensorRole, TensorRole::*};
use crate::{
    Result, ensure,
    spec::{Layer, Linear, LowRank, RwkvTimeMix, Sublayer, Wkv7},
};

pub const RWKV7: Architecture = Architecture::new("rwkv7", describe);

fn describe(builder: &mut SpecBuilder) -> Result<()> {
    let hidden_size = builder.hidden_size;
    let head_size = builder.keys.size("wkv.head_size", None)?;
    ensure!(
        head_size == Wkv7::HEAD_SIZE && hidden_size.is_multiple_of(head_size),
        UnsupportedModel,
        "RWKV heads of {head_size}, in a width of {hidden_size}, are not supported"
    );
    builder.uses_layer_norm = true;
    builder.input.norm = Some(builder.norm(EmbeddingNorm, hidden_size)?);
    builder.each_layer(&mut |builder| {
        let time_mix = Sublayer::RwkvTimeMix(time_mix(builder)?);
        let size = builder.intermediate_size()?;
        let channel_mix = Sublayer::RwkvChannelMix {
            shift: builder.vector(ChannelMixShift, hidden_size)?,
            up: builder.matrix(ChannelMixUp, hidden_size, size)?,
            down: builder.matrix(ChannelMixDown, size, hidden_size)?,
        };
        let blocks =
            vec![builder.block(AttentionNorm, time_mix)?, builder.block(ChannelMixNorm, channel_mix)?];
        Ok(Layer { blocks, scale: None })
    })
}

fn low_rank(
    builder: &mut SpecBuilder,
    rank_key: &str,
    [down, up]: [TensorRole; 2],
    bias: Option<TensorRole>,
) -> Result<LowRank> {
    let width = builder.hidden_size;
    let rank = builder.keys.size(rank_key, None)?;
    let bias = bias.map(|bias| builder.vector(bias, width)).transpose()?;
    Ok(LowRank {
        down: builder.matrix(down, width, rank)?,
        up: Linear { weight: builder.matrix(up, rank, width)?, bias },
    })
}

fn time_mix(builder: &mut SpecBuilder) -> Result<RwkvTimeMix> {
    const VALUE_RANK: &str = "attention.value_residual_mix_lora_rank";
    let width = builder.hidden_size;
    let layer = builder.layer;
    let shifts = builder.tensors.fused_vectors(&TimeMixShifts.name(layer), [width, 1, 1, 6], &[width; 6])?;
    let value_gate = if layer == 0 {
        // The first layer has no earlier value to mix in. Converters fill these with copies of other tensors.
        builder.keys.ignore(VALUE_RANK);
        [TimeMixValueGateDown, TimeMixValueGateUp, TimeMixValueGateBias]
            .iter()
            .for_each(|role| builder.tensors.ignore(&role.name(0)));
        None
    } else {
        Some(low_rank(
            builder,
            VALUE_RANK,
            [TimeMixValueGateDown, TimeMixValueGateUp],
            Some(TimeMixValueGateBias),
        )?)
    };
    Ok(RwkvTimeMix {
        shifts: core::array::from_fn(|index| shifts[index]),
        receptance: builder.matrix(TimeMixReceptance, width, width)?,
        key: builder.matrix(TimeMixKey, width, width)?,
        value: builder.matrix(TimeMixValue, width, width)?,
        decay: low_rank(
            builder,
            "attention.decay_lora_rank",
            [TimeMixDecayDown, TimeMixDecayUp],
            Some(TimeMixDecayBias),
        )?,
        learning_rate: low_rank(
            builder,
            "attention.iclr_lora_rank",
            [TimeMixRateDown, TimeMixRateUp],
            Some(TimeMixRateBias),
        )?,
        value_gate,
        gate: low_rank(builder, "attention.gate_lora_rank", [TimeMixGateDown, TimeMixGateUp], None)?,
        wkv: Wkv7 {
            removal_key: builder.vector(TimeMixRemovalKey, width)?,
            replacement_key: builder.vector(TimeMixReplacementKey, width)?,
            bonus: builder.vector(TimeMixBonus, width)?,
            norm_weight: builder.vector(TimeMixNorm, width)?,
            norm_bias: builder.tensors.vector(&TimeMixNorm.bias_name(layer), width)?,
        },
        output: builder.matrix(TimeMixOutput, width, width)?,
    })
}
