//! Runs Whisper's audio encoder on the windows that the scheduler asks for.
//!
//! Each convolution is a matmul over its input's neighbouring frames (im2col). The first has a row for each frame,
//! and is one stage. The second has a row for every other frame, as the transformer does, and those are the next.

use alloc::{rc::Rc, vec, vec::Vec};
use core::{
    slice,
    task::{Poll, Waker, ready},
};

use crate::{
    Error, Result,
    activation::Activation,
    encoder::{BackendFactory, StageOutput, StagePlan, Stages},
    ensure,
    plan::EncoderStage,
    scheduler::{Scheduler, SequenceId},
    spec::{AudioEncoderSpec, ModelSpec},
    try_filled,
    weights::WeightId,
};

const KERNEL_SIZE: usize = AudioEncoderSpec::KERNEL_SIZE;
/// Of each convolution.
const STRIDES: [usize; 2] = [1, 2];

/// The stages of a model's encoder.
#[inline(never)]
pub fn stage_plans(model: &ModelSpec, spec: &AudioEncoderSpec) -> Vec<StagePlan> {
    let [first, second] = &spec.convolutions;
    let convolution = EncoderStage {
        width: KERNEL_SIZE * spec.mel_bins,
        head: &[(*first, Activation::Gelu)],
        ..EncoderStage::default()
    };
    let transformer = EncoderStage {
        width: model.hidden_size,
        position_table: Some(spec.position_table),
        projections: slice::from_ref(second),
        projection_activation: Some(Activation::Gelu),
        layers: &spec.layers,
        norm: Some(spec.output_norm),
        ..EncoderStage::default()
    };
    vec![
        StagePlan { plan: convolution.plan(model.weights.clone()), rows: STRIDES[1] * spec.positions },
        StagePlan { plan: transformer.plan(model.weights.clone()), rows: spec.positions },
    ]
}

pub struct AudioEncoder {
    stages: Stages,
    /// What each convolution takes.
    channels: [usize; 2],
    frames: usize,
    /// The spectrogram that [`step`](Self::step) is encoding. A sequence's id may come again, with another window.
    window: Option<Rc<[f32]>>,
    pub encoded_windows: usize,
}

impl AudioEncoder {
    /// It has no weights yet.
    pub fn new(model: &ModelSpec, spec: &AudioEncoderSpec, make: BackendFactory) -> Result<Self> {
        Ok(Self {
            stages: Stages::new(stage_plans(model, spec), make)?,
            channels: [spec.mel_bins, model.hidden_size],
            frames: STRIDES[1] * spec.positions,
            window: None,
            encoded_windows: 0,
        })
    }

    pub fn mel_bins(&self) -> usize {
        self.channels[0]
    }

    /// The frames in a window.
    pub fn frames(&self) -> usize {
        self.frames
    }

    /// Whether a weight is the encoder's. The decoder shares none.
    pub fn uses_weight(&self, id: WeightId) -> bool {
        self.stages.uses_weight(id)
    }

    /// As [`Backend::load`](crate::backend::Backend::load).
    pub fn load(&mut self, id: WeightId, first_row: usize, bytes: &[u8]) -> Result<()> {
        self.stages.load(id, first_row, bytes)
    }

    /// Starts on a spectrogram of at most a window, and abandons any other. `mel`: `[frames, mel_bins]`.
    pub fn start(&mut self, mel: &[f32]) -> Result<()> {
        self.window = None;
        ensure!(
            mel.len().is_multiple_of(self.mel_bins())
                && (1..=self.frames).contains(&(mel.len() / self.mel_bins())),
            InvalidArgument,
            "the encoder takes up to {} frames of {} mel bins",
            self.frames,
            self.mel_bins()
        );
        self.submit(0, mel)
    }

    /// Starts a stage on its convolution's input, `[frames, channels]`, which is padded with a frame of zeros at
    /// each end.
    fn submit(&mut self, stage: usize, input: &[f32]) -> Result<()> {
        let (channels, stride) = (self.channels[stage], STRIDES[stage]);
        let rows = (input.len() / channels).div_ceil(stride);
        // `[rows, channels, KERNEL_SIZE]`.
        let mut columns = try_filled(0.0, rows.saturating_mul(channels * KERNEL_SIZE))?;
        let zeros = vec![0.0; channels];
        let padded_frame = |index: usize| {
            index.checked_sub(1).and_then(|index| input.chunks_exact(channels).nth(index)).unwrap_or(&zeros)
        };
        for (row, taps) in columns.as_chunks_mut().0.chunks_exact_mut(channels).enumerate() {
            let [before, centre, after] = [0, 1, 2].map(|tap| padded_frame(stride * row + tap));
            for (taps, ((&before, &centre), &after)) in
                taps.iter_mut().zip(before.iter().zip(centre).zip(after))
            {
                *taps = [before, centre, after];
            }
        }
        self.stages.submit(stage, Stages::batch(rows, vec![columns]))
    }

    /// Does a short piece of work, and is ready with the encoder's output: `[frames / 2, hidden_size]`. With no
    /// spectrogram, it is ready with nothing when the back ends can take more weights.
    pub fn poll(&mut self, waker: &Waker) -> Poll<Result<Option<Vec<f32>>>> {
        match ready!(self.stages.poll(waker))? {
            Some(StageOutput { stage: 0, values }) => {
                self.submit(1, &values)?;
                waker.wake_by_ref();
                Poll::Pending
            }
            output => Poll::Ready(Ok(output.map(|output| output.values))),
        }
    }

    /// Whether [`step`](Self::step) has work under way, and so will wake its caller.
    pub fn is_encoding(&self) -> bool {
        self.window.is_some()
    }

    /// Does a short piece of work on the window that the scheduler wants, and gives it the result. A failure names
    /// its sequence.
    #[inline(never)]
    pub fn step(
        &mut self,
        scheduler: &mut Scheduler,
        waker: &Waker,
    ) -> core::result::Result<(), (SequenceId, Error)> {
        let Some((id, mel)) = scheduler.wanted_window() else {
            self.window = None;
            return Ok(());
        };
        match self.poll_window(mel, waker) {
            Poll::Pending => self.window = Some(Rc::clone(mel)),
            Poll::Ready(output) => {
                self.window = None;
                scheduler.provide_embeddings(id, 0, output.map_err(|error| (id, error))?.into());
                self.encoded_windows += 1;
            }
        }
        Ok(())
    }

    fn poll_window(&mut self, mel: &Rc<[f32]>, waker: &Waker) -> Poll<Result<Vec<f32>>> {
        if !self.window.as_ref().is_some_and(|window| Rc::ptr_eq(window, mel)) {
            self.start(mel)?;
        }
        let output = ready!(self.poll(waker))?.unwrap_or_default();
        Poll::Ready(self.ensure_whole(&output).map(|()| output))
    }

    /// The KV cache saturates, so it would hide a value that is not finite.
    fn ensure_whole(&self, output: &[f32]) -> Result<()> {
        let floats = self.frames / STRIDES[1] * self.channels[1];
        ensure!(output.len() == floats, InvalidArgument, "a window must have {} frames", self.frames);
        ensure!(
            output.iter().all(|x| x.is_finite()),
            CorruptModel,
            "the audio encoder gave values that are not finite; download the file again"
        );
        Ok(())
    }
}
