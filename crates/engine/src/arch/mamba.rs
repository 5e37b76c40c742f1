//! State-space models: Mamba-2, and the hybrids Falcon-H1 and Jamba. Granite's hybrid is with the other
//! Granites.

use alloc::vec;

use super::{Architecture, SpecBuilder, TensorRole};
use crate::{
    Result,
    activation::Activation,
    ensure,
    spec::{Layer, Linear, Mamba, Norm, ResidualBlock, Selection, SelectiveScan, Sublayer},
    weights::WeightId,
};

pub const MAMBA2: Architecture = Architecture::new("mamba2", mamba2);
pub const FALCON_H1: Architecture = Architecture::new("falcon-h1", falcon_h1);
pub const JAMBA: Architecture = Architecture::new("jamba", jamba);

/// The GPU keeps a channel's state in its threads' registers.
const MAX_STATE_SIZE: usize = 256;

fn mamba2(builder: &mut SpecBuilder) -> Result<()> {
    builder.each_layer(&mut |builder| {
        let mixer = mamba2_mixer(builder)?;
        Ok(Layer { blocks: vec![builder.block(TensorRole::AttentionNorm, mixer)?], scale: None })
    })
}

/// Mamba-2 and attention side by side. The converter has folded the model's many multipliers into its weights.
fn falcon_h1(builder: &mut SpecBuilder) -> Result<()> {
    let rope = builder.rope()?;
    builder.each_layer(&mut |builder| {
        let mixer = mamba2_mixer(builder)?;
        let parallel = Some(Sublayer::Attention(builder.attention(Some(rope))?));
        let feed_forward = builder.gated_mlp(Activation::Silu)?;
        let blocks = vec![
            ResidualBlock { parallel, ..builder.block(TensorRole::AttentionNorm, mixer)? },
            builder.block(TensorRole::FalconFeedForwardNorm, feed_forward)?,
        ];
        Ok(Layer { blocks, scale: None })
    })
}

/// Mamba, with a few layers of attention that have no RoPE.
fn jamba(builder: &mut SpecBuilder) -> Result<()> {
    builder.each_layer(&mut |builder| {
        let mixer = match builder.is_recurrent_layer()? {
            true => mamba_mixer(builder)?,
            false => Sublayer::Attention(builder.attention(None)?),
        };
        let feed_forward = builder.moe_or_mlp("feed_forward_length", false)?;
        builder.pre_norm_layer(mixer, feed_forward)
    })
}

fn selective_scan(
    builder: &mut SpecBuilder,
    channels: usize,
    heads: usize,
    groups: usize,
) -> Result<SelectiveScan> {
    const MULTIPLE: usize = SelectiveScan::SIZE_MULTIPLE;
    let state_size = builder.keys.size("ssm.state_size", None)?;
    let head_size = channels / heads;
    let is_mamba = (head_size, groups) == (1, 1);
    ensure!(
        channels.is_multiple_of(heads)
            && heads.is_multiple_of(groups)
            && (if is_mamba { channels } else { head_size }).is_multiple_of(MULTIPLE)
            && state_size.is_multiple_of(MULTIPLE)
            && state_size <= MAX_STATE_SIZE,
        UnsupportedModel,
        "a scan of {channels} channels in {heads} heads and {groups} groups, with states of {state_size}, is not supported"
    );
    let mut vector =
        |role: TensorRole, columns, rows| builder.tensors.flattened(&role.name(builder.layer), columns, rows);
    let (a, d) = match is_mamba {
        true => (vector(TensorRole::SsmA, state_size, heads)?, vector(TensorRole::SsmD, heads, 1)?),
        false => (vector(TensorRole::SsmA, 1, heads)?, vector(TensorRole::SsmD, 1, heads)?),
    };
    Ok(SelectiveScan { heads, head_size, groups, state_size, a, d })
}

/// The parts that both generations share. `conv_channels` is the output size of `input`.
fn mixer(
    builder: &mut SpecBuilder,
    [gate, input]: [WeightId; 2],
    conv_channels: usize,
    selection: Selection,
    scan: SelectiveScan,
    norm: Option<Norm>,
) -> Result<Sublayer> {
    let conv = builder.conv(TensorRole::SsmConv, "ssm.conv_kernel", conv_channels)?;
    let output = builder.matrix(TensorRole::SsmOutput, scan.channels(), builder.hidden_size)?;
    Ok(Sublayer::Mamba(Mamba { gate, input, conv, selection, scan, norm, output }))
}

pub fn mamba2_mixer(builder: &mut SpecBuilder) -> Result<Sublayer> {
    let keys = builder.keys;
    let channels = keys.size("ssm.inner_size", None)?;
    let heads = keys.size("ssm.time_step_rank", None)?;
    let groups = keys.size("ssm.group_count", None)?;
    let scan = selective_scan(builder, channels, heads, groups)?;
    let conv_channels = channels.saturating_add(groups.saturating_mul(2 * scan.state_size));
    let name = TensorRole::SsmInput.name(builder.layer);
    let [gate, input, dt] =
        builder.tensors.fused(&name, builder.hidden_size, [channels, conv_channels, heads], 1)?;
    let dt = Linear { weight: dt, bias: Some(builder.vector(TensorRole::SsmTimeStepBias, heads)?) };
    let mut norm = None;
    if builder.has(TensorRole::SsmNorm) {
        let name = TensorRole::SsmNorm.name(builder.layer);
        let weight = Some(builder.tensors.flattened(&name, channels / groups, groups)?);
        let plain = builder.unweighted_norm(channels / groups)?;
        norm = Some(Norm {
            weight,
            epsilon: keys.optional_positive("ssm.norm_epsilon")?.unwrap_or(plain.epsilon),
            ..plain
        });
    }
    mixer(builder, [gate, input], conv_channels, Selection::Parallel { dt }, scan, norm)
}

fn mamba_mixer(builder: &mut SpecBuilder) -> Result<Sublayer> {
    let channels = builder.keys.size("ssm.inner_size", None)?;
    let rank = builder.keys.size("ssm.time_step_rank", None)?;
    let scan = selective_scan(builder, channels, channels, 1)?;
    let size = scan.state_size;
    let layer = builder.layer;
    let [input, gate] =
        builder.tensors.fused(&TensorRole::SsmInput.name(layer), builder.hidden_size, [channels; 2], 1)?;
    let selection = Selection::Sequential {
        projections: builder.tensors.fused(
            &TensorRole::SsmSelection.name(layer),
            channels,
            [rank, size, size],
            1,
        )?,
        norms: [
            builder.norm(TensorRole::SsmTimeStepNorm, rank)?,
            builder.norm(TensorRole::SsmBNorm, size)?,
            builder.norm(TensorRole::SsmCNorm, size)?,
        ],
        dt: builder.linear(TensorRole::SsmTimeStep, rank, channels)?,
    };
    mixer(builder, [gate, input], channels, selection, scan, None)
}
