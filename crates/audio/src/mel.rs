//! Whisper's log-mel spectrogram, as transformers' `WhisperFeatureExtractor` computes it.

use std::f64::consts::TAU;

use minnow_engine::speech::{SAMPLE_RATE, WINDOW_SAMPLES};
use realfft::RealFftPlanner;

/// A frame is 25 ms, and one starts every 10 ms.
const FFT_SIZE: usize = 400;
const HOP: usize = 160;
const FRAMES: usize = WINDOW_SAMPLES / HOP;

/// In log10 of power: the least value, and how far below the window's greatest any may be.
const FLOOR: f32 = -10.0;
const DYNAMIC_RANGE: f32 = 8.0;

/// A triangle over the FFT's bins from `first` on.
struct Filter {
    first: usize,
    weights: Vec<f32>,
}

/// Slaney's filter bank. His scale is linear up to 1 kHz, which is 15 mels, and then has 27 mels to a factor of 6.4.
fn mel_filters(count: usize) -> Vec<Filter> {
    let log_step = 6.4f64.ln() / 27.0;
    let highest = 15.0 + (SAMPLE_RATE as f64 / 2000.0).ln() / log_step;
    let edge_hertz = |index: usize| match highest * index as f64 / (count + 1) as f64 {
        mel @ ..15.0 => mel * 1000.0 / 15.0,
        mel => 1000.0 * ((mel - 15.0) * log_step).exp(),
    };
    let bin_hertz = SAMPLE_RATE as f64 / FFT_SIZE as f64;
    let filter = |index: usize| {
        let [low, centre, high] = [0, 1, 2].map(|offset| edge_hertz(index + offset));
        let weight = |bin: usize| {
            let hertz = bin as f64 * bin_hertz;
            let height = ((hertz - low) / (centre - low)).min((high - hertz) / (high - centre));
            // Each triangle has an area of 1.
            (height.max(0.0) * 2.0 / (high - low)) as f32
        };
        let first = (low / bin_hertz) as usize;
        Filter { first, weights: (first..=(high / bin_hertz) as usize).map(weight).collect() }
    };
    (0..count).map(filter).collect()
}

/// `samples` are 16 kHz mono, and are padded with zeros or cut to 30 seconds. Returns `[3000, mel_bins]`.
pub fn log_mel(samples: &[f32], mel_bins: usize) -> Vec<f32> {
    let filters = mel_filters(mel_bins);
    let hann = Vec::from_iter((0..FFT_SIZE).map(|at| 0.5 - 0.5 * (TAU * at as f64 / FFT_SIZE as f64).cos()));
    let fft = RealFftPlanner::<f32>::new().plan_fft_forward(FFT_SIZE);
    let (mut frame, mut spectrum) = (fft.make_input_vec(), fft.make_output_vec());
    let mut scratch = fft.make_scratch_vec();
    // Frames are centred on their hop, so the first and the last reach into reflections of the window.
    let padded = |at: usize| {
        let at = at.abs_diff(FFT_SIZE / 2);
        samples.get(at.min(2 * (WINDOW_SAMPLES - 1) - at)).copied().unwrap_or(0.0)
    };
    let mut mel = vec![FLOOR; FRAMES * mel_bins];
    // Later frames have only padding.
    for index in 0..(samples.len() + FFT_SIZE / 2).div_ceil(HOP).min(FRAMES) {
        for (at, (value, &weight)) in frame.iter_mut().zip(&hann).enumerate() {
            *value = padded(index * HOP + at) * weight as f32;
        }
        fft.process_with_scratch(&mut frame, &mut spectrum, &mut scratch).expect("the plan made the buffers");
        for (value, Filter { first, weights }) in mel[index * mel_bins..].iter_mut().zip(&filters) {
            let bins = weights.iter().zip(&spectrum[*first..]);
            *value = bins.map(|(weight, bin)| weight * bin.norm_sqr()).sum::<f32>().log10().max(FLOOR);
        }
    }
    let least = mel.iter().copied().fold(FLOOR, f32::max) - DYNAMIC_RANGE;
    mel.iter_mut().for_each(|value| *value = (value.max(least) + 4.0) / 4.0);
    mel
}
