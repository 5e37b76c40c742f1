//! Streams a projector (a vision model's `mmproj` file) into an [`Encoder`], for a model that is already loaded.
//!
//! The encoder runs on the GPU if any of the model does, and falls back to the CPU. The host drives the load as it
//! drives a [`Loader`](crate::Loader).

use std::{
    rc::Rc,
    task::{Poll, Waker, ready},
};

use minnow_engine::{
    Error, ErrorCode, Result,
    backend::{GpuJob, block_on},
    bail, error,
    gguf::{Header, HeaderReader},
    plan::Plan,
    spec::ModelSpec,
    vision::{self, Encoder, ProjectorType, Tile, VisionSpec},
};

use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::{
    memory::{ensure_projector_fits, projector_bytes},
    weight_reads::WeightReads,
};
use crate::{Devices, LoadOptions, LoadedModel, Model, Placement, ReadRequest};

/// It sizes the encoder's buffers on a GPU, and allows each family's own default.
const MAX_IMAGE_TOKENS: usize = 1280;

/// The most tokens that one picture may take.
pub fn max_image_tokens(context_length: usize) -> usize {
    context_length.min(MAX_IMAGE_TOKENS)
}

/// Checks a projector against its model.
fn describe(header: &Header, text: &ModelSpec) -> Result<VisionSpec> {
    let spec = vision::describe(header)?;
    spec.ensure_fits(text)?;
    Ok(spec)
}

/// See [`Estimate::projector`](crate::Estimate::projector).
#[inline(never)]
pub(super) fn estimate(
    header: &Header,
    text: &ModelSpec,
    placement: &Placement,
    options: &LoadOptions,
) -> Result<(u64, Option<Error>)> {
    let bytes = projector_bytes(&describe(header, text)?, placement);
    Ok((bytes, ensure_projector_fits(bytes, placement, options, placement.gpu_layers == 0).err()))
}

enum Stage {
    Header(HeaderReader),
    Weights { encoder: Box<Encoder>, reads: WeightReads, is_warming_up: bool },
    Failed,
}

pub struct ProjectorLoader {
    text: Rc<ModelSpec>,
    placement: Placement,
    options: LoadOptions,
    /// It loses its GPU when that fails.
    devices: Devices,
    stage: Stage,
    /// A hash of the weights that have been fed.
    fingerprint: u64,
}

impl ProjectorLoader {
    /// `model` must have been loaded for a host that [has a projector](crate::Host::has_projector).
    pub fn new(size: u64, model: &LoadedModel, options: LoadOptions, devices: Devices) -> Result<Self> {
        let text = model
            .text_spec
            .clone()
            .ok_or_else(|| error!(InvalidArgument, "an embedding model takes no projector"))?;
        let stage = Stage::Header(HeaderReader::new(size));
        Ok(Self { text, placement: model.placement.clone(), options, devices, stage, fingerprint: 0 })
    }

    /// Makes an empty encoder, on the GPU if there still is one.
    fn start(&mut self, spec: VisionSpec) -> Result<()> {
        let gpu = self.devices.gpu.as_ref().ok();
        ensure_projector_fits(
            projector_bytes(&spec, &self.placement),
            &self.placement,
            &self.options,
            gpu.is_none(),
        )?;
        let max_tokens = max_image_tokens(self.placement.context_length);
        let made = Encoder::new(spec.clone(), max_tokens, &|plan, capacity| match gpu {
            // With an empty miniature, the self-test checks only the matmul and attention kernels.
            Some(gpu) => gpu(GpuJob { plan, capacity, check: Some(Plan::default()), is_baseline: false }),
            None => (self.devices.cpu)(plan),
        });
        match made {
            Ok(encoder) => {
                self.fingerprint = 0;
                let reads = WeightReads::new(&spec.weights, spec.sources.clone());
                self.stage = Stage::Weights { encoder: Box::new(encoder), reads, is_warming_up: false };
                Ok(())
            }
            Err(cause) => self.start_on_cpu(spec, cause),
        }
    }

    /// Returns `cause` unless it is a failure of the GPU.
    fn start_on_cpu(&mut self, spec: VisionSpec, cause: Error) -> Result<()> {
        self.stage = Stage::Failed;
        if self.devices.gpu.is_err() || cause.code == ErrorCode::CorruptModel {
            return Err(cause);
        }
        self.devices.gpu = Err(cause);
        self.start(spec)
    }

    /// Ready when the encoder can take more weights, or has finished its warm-up. If the GPU fails, loading restarts
    /// from the first weight.
    pub fn poll(&mut self, waker: &Waker) -> Poll<Result<()>> {
        while let Stage::Weights { encoder, reads, is_warming_up } = &mut self.stage {
            let outcome = match ready!(encoder.poll(waker)) {
                // One tile proves that the GPU holds all the weights, and can run the shaders.
                Ok(()) if self.devices.gpu.is_ok() && reads.wanted().is_none() && !*is_warming_up => {
                    *is_warming_up = true;
                    encoder.start(&blank_tile(encoder.spec()))
                }
                Ok(()) => break,
                failure => failure,
            };
            if let Err(cause) = outcome {
                let spec = encoder.spec().clone();
                self.start_on_cpu(spec, cause)?;
            }
        }
        Poll::Ready(Ok(()))
    }

    /// The range to feed next, or `None` once everything has been read.
    pub fn wanted(&self) -> Option<ReadRequest> {
        match &self.stage {
            Stage::Header(reader) => Some(ReadRequest::of_header(0, reader)),
            Stage::Weights { reads, .. } => reads.wanted(),
            Stage::Failed => None,
        }
    }

    pub fn feed(&mut self, bytes: &[u8]) -> Result<()> {
        ReadRequest::ensure_answered(self.wanted(), bytes)?;
        match &mut self.stage {
            Stage::Header(reader) => match reader.feed(bytes)? {
                Some(header) => self.start(describe(&header, &self.text)?),
                None => Ok(()),
            },
            Stage::Weights { encoder, reads, .. } => {
                self.fingerprint = xxh3_64_with_seed(bytes, self.fingerprint);
                let Err(cause) = reads.feed(bytes, |id, first_row| encoder.load(id, first_row, bytes)) else {
                    return Ok(());
                };
                let spec = encoder.spec().clone();
                self.start_on_cpu(spec, cause)
            }
            Stage::Failed => Ok(()),
        }
    }

    /// Does the whole load from a file that is in memory or memory-mapped. `consumed` is called with each range that
    /// is no longer needed.
    pub fn feed_slice(&mut self, file: &[u8], mut consumed: impl FnMut(ReadRequest)) -> Result<()> {
        while let Some(read) = self.wanted() {
            self.feed(&file[read.offset as usize..][..read.bytes])?;
            consumed(read);
            block_on(|waker| self.poll(waker))?;
        }
        Ok(())
    }

    /// Gives the encoder to the model, and adds to its `fallback_reason` if the encoder could not join it on the GPU.
    pub fn finish(self, model: &mut Model) -> Result<()> {
        let unread = self.wanted();
        let (Stage::Weights { mut encoder, is_warming_up, .. }, None) = (self.stage, unread) else {
            bail!(Internal, "the projector has not finished loading");
        };
        if is_warming_up {
            encoder.take_embeddings();
        }
        model.use_encoder(*encoder, self.fingerprint, self.devices.gpu.is_ok());
        if let (Err(cause), 1..) = (self.devices.gpu, self.placement.gpu_layers) {
            let reason = &mut model.loaded.placement.fallback_reason;
            let earlier = reason.take().map_or(String::new(), |earlier| earlier + " ");
            *reason = Some(format!("{earlier}The projector runs on the CPU: {cause}."));
        }
        Ok(())
    }
}

/// The smallest tile that the encoder takes.
fn blank_tile(spec: &VisionSpec) -> Tile {
    let side = match spec.kind {
        ProjectorType::Idefics3 | ProjectorType::Gemma3 => spec.image_size,
        _ => spec.patch_size * spec.merge_size,
    };
    Tile { width: side, height: side, rgb: vec![0; 3 * side * side], digest: [0; 32] }
}
