//! A window of audio, as the front end hands it to a speech model. In a browser it crosses from one wasm module to
//! another as bytes.

use alloc::vec::Vec;

pub const SAMPLE_RATE: usize = 16_000;

/// Whisper hears 30 seconds at a time.
pub const WINDOW_SAMPLES: usize = 30 * SAMPLE_RATE;

#[derive(Clone, Debug, PartialEq)]
pub struct Window {
    /// How much audio it covers. The rest of the spectrogram is padding.
    pub samples: usize,
    /// Whether a pause or the audio's end follows, so that its last word is whole.
    pub ends_in_pause: bool,
    /// The log-mel spectrogram: `[frames, mel_bins]`. It is empty if the window is silent.
    pub mel: Vec<f32>,
}

impl Window {
    pub fn to_bytes(&self) -> Vec<u8> {
        let header = [self.samples as u32, self.ends_in_pause.into()];
        header.into_iter().chain(self.mel.iter().map(|x| x.to_bits())).flat_map(u32::to_le_bytes).collect()
    }

    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let ([samples, ends_in_pause, mel @ ..], []) = bytes.as_chunks() else { return None };
        Some(Self {
            samples: u32::from_le_bytes(*samples) as usize,
            ends_in_pause: ends_in_pause[0] != 0,
            mel: mel.iter().map(|&word| f32::from_le_bytes(word)).collect(),
        })
    }
}
