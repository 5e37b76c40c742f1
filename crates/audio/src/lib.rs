//! Turns audio into the [`Window`]s that a speech encoder takes: it resamples to 16 kHz, passes over silence, and
//! makes Whisper's log-mel spectrogram. [`UtteranceCutter`] cuts live speech at its pauses. The feature `decode` adds
//! audio files.

#[cfg(feature = "decode")]
mod decode;
mod levels;
mod mel;
mod resample;
mod utterances;

#[cfg(feature = "decode")]
pub use decode::Decoder;
pub use mel::log_mel;
use minnow_engine::{
    Result, ensure,
    speech::{SAMPLE_RATE, WINDOW_SAMPLES, Window},
};
pub use resample::Resampler;
pub use utterances::{DEFAULT_PAUSE_SECONDS, Utterance, UtteranceCutter};

/// A silence this long at either end of a window is left out of it. Whisper makes up words for one at the end, and
/// cannot start its first segment after one at the start.
const LONG_SILENCE: usize = 3 * SAMPLE_RATE / 2;

/// A window also ends at a silence this long, across which Whisper would stretch a segment. Each cut costs a run of the
/// encoder.
const MAX_GAP: usize = 5 * SAMPLE_RATE;

/// What is kept of such a silence, for a word that starts or ends softly.
const KEPT_SILENCE: usize = SAMPLE_RATE / 2;

/// Lossy codecs and resampling overshoot 1 a little. Samples beyond this have another scale, such as 16-bit integers'.
const MAX_PEAK: f32 = 2.0;

/// The window at the start of `samples`, which are 16 kHz mono. `is_last` says that no audio follows them.
pub fn next_window(samples: &[f32], is_last: bool, mel_bins: usize) -> Result<Window> {
    let is_last = is_last && samples.len() <= WINDOW_SAMPLES;
    let mut samples = samples[..samples.len().min(WINDOW_SAMPLES)].to_vec();
    ensure_finite(&samples)?;
    let peak = samples.iter().fold(0.0, |peak, sample| sample.abs().max(peak));
    if peak > MAX_PEAK {
        samples.iter_mut().for_each(|sample| *sample /= peak);
    }
    let silence = |samples| Window { samples, ends_in_pause: true, mel: Vec::new() };
    let Some(sound) = levels::find_sound(&samples, MAX_GAP) else { return Ok(silence(samples.len())) };
    if sound.start >= LONG_SILENCE {
        return Ok(silence(sound.start - KEPT_SILENCE));
    }
    let has_pause = sound.end + LONG_SILENCE <= samples.len();
    if has_pause {
        samples.truncate(sound.end + KEPT_SILENCE);
    }
    Ok(Window {
        samples: samples.len(),
        ends_in_pause: has_pause || is_last,
        mel: log_mel(&samples, mel_bins),
    })
}

fn ensure_finite(samples: &[f32]) -> Result<()> {
    ensure!(
        samples.iter().all(|sample| sample.is_finite()),
        InvalidArgument,
        "the audio has a sample that is NaN or infinite; samples must be numbers from -1 to 1"
    );
    Ok(())
}
