//! Resamples a stream to 16 kHz with rubato's windowed sinc filter.

use std::fmt::Display;

use minnow_engine::{Error, Result, ensure, error, speech::SAMPLE_RATE};
use rubato::{
    Async, FixedAsync, Resampler as _, SincInterpolationParameters, SincInterpolationType, WindowFunction,
    audioadapter_buffers::direct::InterleavedSlice,
};

use crate::ensure_finite;

const MIN_RATE: u32 = 1_000;
const MAX_RATE: u32 = 768_000;

/// The input samples that are filtered at a time.
const CHUNK: usize = 512;

/// The filter's length, in samples at the lower of the two rates.
const TAPS: usize = 96;

/// Its output has no delay, and lasts as long as its input.
pub struct Resampler {
    rate: u32,
    /// Absent if the rate is 16 kHz already.
    filter: Option<Async<f32>>,
    /// Less than a chunk.
    pending: Vec<f32>,
    /// How many of the filter's next outputs come before the start of the audio.
    delay: usize,
    read: u64,
    written: u64,
}

impl Resampler {
    pub fn new(rate: u32) -> Result<Self> {
        ensure!(
            (MIN_RATE..=MAX_RATE).contains(&rate),
            InvalidArgument,
            "the audio's sample rate must be from {MIN_RATE} to {MAX_RATE} Hz, not {rate}"
        );
        let ratio = SAMPLE_RATE as f64 / f64::from(rate);
        let taps = (TAPS as f64 / ratio.min(1.0)) as usize;
        let parameters = SincInterpolationParameters::new(taps, WindowFunction::Hann2)
            .interpolation(SincInterpolationType::Linear);
        let make = || Async::new_sinc(ratio, 1.0, &parameters, CHUNK, 1, FixedAsync::Input).map_err(failed);
        let filter = (rate as usize != SAMPLE_RATE).then(make).transpose()?;
        let delay = filter.as_ref().map_or(0, Async::output_delay);
        Ok(Self { rate, filter, pending: Vec::new(), delay, read: 0, written: 0 })
    }

    pub fn rate(&self) -> u32 {
        self.rate
    }

    /// Takes mono samples, and appends to `out` those that are ready.
    pub fn push(&mut self, samples: &[f32], out: &mut Vec<f32>) -> Result<()> {
        ensure_finite(samples)?;
        let Some(filter) = &mut self.filter else {
            out.extend(samples);
            return Ok(());
        };
        self.read += samples.len() as u64;
        self.pending.extend(samples);
        let (chunks, _) = self.pending.as_chunks::<CHUNK>();
        for chunk in chunks {
            let input = InterleavedSlice::new(chunk, 1, CHUNK).map_err(failed)?;
            let output = filter.process(&input, None).map_err(failed)?.take_data();
            let early = self.delay.min(output.len());
            self.delay -= early;
            self.written += (output.len() - early) as u64;
            out.extend(&output[early..]);
        }
        self.pending.drain(..chunks.len() * CHUNK);
        Ok(())
    }

    /// Ends the stream, and appends what the filter still holds.
    pub fn finish(&mut self, out: &mut Vec<f32>) -> Result<()> {
        let total = (self.read * SAMPLE_RATE as u64).div_ceil(self.rate.into());
        let end = out.len() + total.saturating_sub(self.written) as usize;
        while out.len() < end {
            self.push(&[0.0; CHUNK], out)?;
        }
        out.truncate(end);
        (self.read, self.written) = (0, 0);
        Ok(())
    }
}

fn failed(cause: impl Display) -> Error {
    error!(Internal, "cannot resample the audio: {cause}")
}
