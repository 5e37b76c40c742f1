//! The exports that take mono samples in the buffer.

use std::cell::RefCell;

use minnow_audio::{Resampler, UtteranceCutter, next_window};
use minnow_wasm_buffer::with_buffer;

use crate::to_bytes;

thread_local! {
    /// With the sample rate that it takes.
    static RESAMPLER: RefCell<Option<(u32, Resampler)>> = RefCell::default();
    static CUTTER: RefCell<Option<UtteranceCutter>> = RefCell::default();
}

fn to_samples(bytes: &[u8]) -> Vec<f32> {
    bytes.as_chunks().0.iter().map(|&sample| f32::from_le_bytes(sample)).collect()
}

/// Turns samples at 16 kHz into an encoded `Window`.
#[unsafe(no_mangle)]
pub extern "C" fn window(is_last: bool, mel_bins: usize) -> bool {
    with_buffer(|bytes| Ok(next_window(&to_samples(bytes), is_last, mel_bins)?.to_bytes()))
}

/// Turns a stream's next samples into those at 16 kHz. The rate may change from one call to the next.
#[unsafe(no_mangle)]
pub extern "C" fn resample(rate: u32, is_last: bool) -> bool {
    with_buffer(|bytes| {
        let mut output = Vec::new();
        let mut resampler = match RESAMPLER.take() {
            Some((last_rate, resampler)) if last_rate == rate => resampler,
            Some((_, mut earlier)) => earlier.finish(&mut output).and_then(|()| Resampler::new(rate))?,
            None => Resampler::new(rate)?,
        };
        resampler.push(&to_samples(bytes), &mut output)?;
        if is_last {
            resampler.finish(&mut output)?;
        } else {
            RESAMPLER.set(Some((rate, resampler)));
        }
        Ok(to_bytes(&output))
    })
}

/// Takes a live stream's next samples at 16 kHz. Gives each utterance that has ended: its length as an f32, which
/// holds any window's exactly, and then its samples.
#[unsafe(no_mangle)]
pub extern "C" fn cut(pause_seconds: f32, is_last: bool) -> bool {
    with_buffer(|bytes| {
        CUTTER.with_borrow_mut(|cutter| {
            let cutter = cutter.get_or_insert_with(|| UtteranceCutter::new(pause_seconds));
            let mut ended = cutter.push(&to_samples(bytes));
            if is_last {
                ended.extend(cutter.finish());
            }
            let mut packed = Vec::new();
            for utterance in ended {
                packed.push(utterance.samples.len() as f32);
                packed.extend(utterance.samples);
            }
            Ok(to_bytes(&packed))
        })
    })
}

/// Gives the samples of the utterance that has not ended, if there is one.
#[unsafe(no_mangle)]
pub extern "C" fn current_utterance() -> bool {
    let current = CUTTER.with_borrow(|cutter| cutter.as_ref()?.current());
    with_buffer(|_| Ok(current.map(|utterance| to_bytes(&utterance.samples)).unwrap_or_default()))
}
