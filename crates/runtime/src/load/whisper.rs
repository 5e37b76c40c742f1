//! The part of a load that only a speech model has: its audio encoder, whose weights are in the decoder's file.

use std::task::{Poll, Waker, ready};

use minnow_engine::{
    Result,
    backend::GpuJob,
    plan::Plan,
    spec::{AudioEncoderSpec, ModelSpec},
    weights::WeightId,
    whisper::{AudioEncoder, stage_plans},
};

use super::memory::working_bytes;
use crate::{CpuFactory, GpuFactory};

/// Enough for the kernels that a whole window takes.
const WARM_UP_FRAMES: usize = 64;

/// What the encoder takes: its weights, its activations, and the copies of each stage's input and output that the
/// host keeps.
#[inline(never)]
pub fn encoder_bytes(model: &ModelSpec, spec: &AudioEncoderSpec) -> u64 {
    let stages = stage_plans(model, spec).into_iter().map(|stage| {
        let copies =
            4 * (AudioEncoderSpec::KERNEL_SIZE as u64 + 1) * model.hidden_size as u64 * spec.positions as u64;
        working_bytes(&stage).saturating_add(stage.plan.loaded_bytes()).saturating_add(copies)
    });
    stages.fold(0, u64::saturating_add)
}

/// Makes an encoder with no weights yet, on the GPU if one is given.
#[inline(never)]
pub fn create_encoder(
    model: &ModelSpec,
    spec: &AudioEncoderSpec,
    cpu: &CpuFactory,
    gpu: Option<&GpuFactory>,
    is_baseline: bool,
) -> Result<Box<AudioEncoder>> {
    let encoder = AudioEncoder::new(model, spec, &|plan, capacity| match gpu {
        // With an empty miniature, the self-test checks only the matmul and attention kernels.
        Some(gpu) => gpu(GpuJob { plan, capacity, check: Some(Plan::default()), is_baseline }),
        None => cpu(plan),
    });
    encoder.map(Box::new)
}

/// Loads rows of a weight, if it is the encoder's.
#[inline(never)]
pub fn load(encoder: &mut AudioEncoder, id: WeightId, first_row: usize, bytes: &[u8]) -> Option<Result<()>> {
    encoder.uses_weight(id).then(|| encoder.load(id, first_row, bytes))
}

/// Encodes a moment of silence, for the reasons that the decoder has a warm-up.
#[inline(never)]
pub fn start_warm_up(encoder: &mut AudioEncoder) -> Result<()> {
    encoder.start(&vec![0.0; WARM_UP_FRAMES.min(encoder.frames()) * encoder.mel_bins()])
}

/// Ready when the encoder can take more weights, or has finished its warm-up.
#[inline(never)]
pub fn poll(encoder: &mut AudioEncoder, waker: &Waker) -> Poll<Result<()>> {
    Poll::Ready(ready!(encoder.poll(waker)).map(drop))
}
