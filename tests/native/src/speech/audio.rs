//! The audio front end, against transformers' feature extractor and files that FFmpeg encoded.

use std::{f64::consts::TAU, io::Cursor};

use base64::prelude::*;
use minnow_audio::{Decoder, Resampler, Utterance, UtteranceCutter, log_mel, next_window};
use minnow_engine::{
    ErrorCode::InvalidArgument,
    Result,
    random::Random,
    speech::{SAMPLE_RATE, WINDOW_SAMPLES, Window},
};

use crate::support::{assert_close, assert_refused, recorded};

fn count(seconds: f64) -> usize {
    (seconds * SAMPLE_RATE as f64) as usize
}

fn tone(hertz: f64, rate: u32, samples: usize) -> Vec<f32> {
    (0..samples).map(|at| (TAU * hertz * at as f64 / f64::from(rate)).sin() as f32).collect()
}

fn rms(samples: impl ExactSizeIterator<Item = f32>) -> f64 {
    (samples.len() as f64).recip().sqrt() * samples.map(|x| f64::from(x * x)).sum::<f64>().sqrt()
}

/// Noise, with a tone that swells twice a second, as syllables do, from each start to its end.
fn recording(seconds: f64, noise: f32, loudness: f32, speech: &[(f64, f64)]) -> Vec<f32> {
    let mut random = Random::new(1);
    let sample = |at: usize| {
        let time = at as f64 / SAMPLE_RATE as f64;
        let is_speech = speech.iter().any(|&(start, end)| (start..end).contains(&time));
        let voice = (TAU * 600.0 * time).sin() * (0.1 + (TAU * time).cos().powi(2));
        noise * (2.0 * random.uniform() - 1.0) as f32 + if is_speech { loudness * voice as f32 } else { 0.0 }
    };
    (0..count(seconds)).map(sample).collect()
}

#[test]
fn spectrograms_are_those_of_transformers() {
    for case in recorded("audio.json")["spectrograms"].as_array().unwrap() {
        let [bins, samples] = ["bins", "samples"].map(|key| case[key].as_u64().unwrap());
        let sample = |at: u64| {
            let noise = (at * at * 7919 % 10007) as f64 / 10007.0 - 0.5;
            (0.5 * (0.05 * at as f64 + 3e-6 * at as f64 * at as f64).sin() + 0.02 * noise) as f32
        };
        let mel = log_mel(&Vec::from_iter((0..samples).map(sample)), bins as usize);
        assert_eq!(mel.len() as u64, 3000 * bins);
        for (frame, values) in case["frames"].as_object().unwrap() {
            let found = &mel[frame.parse::<usize>().unwrap() * bins as usize..];
            for (bin, value) in values.as_str().unwrap().split(' ').enumerate() {
                assert_close(found[bin].into(), value.parse().unwrap(), 1e-4, (bins, frame, bin));
            }
        }
    }
}

#[test]
fn resampling_keeps_speech_and_its_times_and_lets_nothing_alias() {
    let resample = |samples: &[f32], rate| {
        let (mut resampler, mut out) = (Resampler::new(rate).unwrap(), Vec::new());
        samples.chunks(333).for_each(|piece| resampler.push(piece, &mut out).unwrap());
        resampler.finish(&mut out).unwrap();
        out
    };
    for rate in [8000, 11_025, 16_000, 22_050, 44_100, 48_000, 96_000] {
        let half_second = |hertz| resample(&tone(hertz, rate, rate as usize / 2), rate);
        // The filter's delay is not a whole number of samples, so a low tone shows the timing.
        let (found, exact) = (half_second(50.0), tone(50.0, 16_000, 8000));
        assert_eq!(found.len(), 8000);
        assert!(rms(found.iter().zip(&exact).map(|(a, b)| a - b)) < 0.03, "{rate}");
        let level = |hertz| rms(half_second(hertz)[1000..7000].iter().copied()) * 2f64.sqrt();
        assert_close(level(0.42 * f64::from(rate.min(16_000))), 1.0, 0.01, rate);
        assert!(rate <= 16_000 || level(8500.0) < 1e-3, "{rate}");
        assert_eq!([0, 1].map(|samples| resample(&vec![0.5; samples], rate).is_empty()), [true, false]);
    }
    assert_refused(Resampler::new(0), InvalidArgument, "sample rate");
}

#[test]
fn silence_and_steady_noise_make_no_spectrogram_but_a_whisper_does() {
    let window = |samples: &[f32]| next_window(samples, true, 80).unwrap();
    let noises = [0.0, 1e-4, 3e-3, 0.3].map(|noise| recording(20.0, noise, 0.0, &[]));
    let others = [Vec::new(), vec![0.5], vec![0.5; 20_000], tone(440.0, 16_000, 50_000)];
    for samples in noises.iter().chain(&others) {
        assert_eq!(window(samples), Window { samples: samples.len(), ends_in_pause: true, mel: Vec::new() });
    }
    for (noise, loudness) in [(1e-4, 1e-3), (0.2, 0.3), (0.0, 30_000.0)] {
        let found = window(&recording(3.0, noise, loudness, &[(0.0, 3.0)]));
        assert_eq!((found.samples, found.mel.len()), (count(3.0), 3000 * 80));
        assert!(found.mel.iter().all(|value| value.abs() < 2.0));
        assert_eq!(Window::from_bytes(&found.to_bytes()), Some(found));
    }
    for bad in [f32::NAN, f32::INFINITY] {
        assert_refused(next_window(&[0.0, bad], true, 80), InvalidArgument, "NaN or infinite");
    }
}

#[test]
fn windows_leave_out_long_silences() {
    let samples = recording(70.0, 1e-3, 0.3, &[(10.0, 15.0), (38.0, 70.0)]);
    let (mut start, mut found) = (0, Vec::new());
    while start < samples.len() {
        let window = next_window(&samples[start..], true, 80).unwrap();
        start += window.samples;
        found.push((start as f64 / SAMPLE_RATE as f64, !window.mel.is_empty(), window.ends_in_pause));
    }
    let expected = [
        (9.5, false, true),
        (15.5, true, true),
        (37.5, false, true),
        (67.5, true, false),
        (70.0, true, true),
    ];
    assert_eq!(found, expected);
}

fn utterances(samples: &[f32], piece: usize) -> Vec<(f64, f64)> {
    let mut cutter = UtteranceCutter::new(0.7);
    let mut found = Vec::from_iter(samples.chunks(piece).flat_map(|piece| cutter.push(piece)));
    found.extend(cutter.finish());
    let times = |Utterance { start, samples: own }: Utterance| {
        assert!(own.len() <= WINDOW_SAMPLES && samples[start as usize..].starts_with(&own));
        (start as f64 / SAMPLE_RATE as f64, (start as usize + own.len()) as f64 / SAMPLE_RATE as f64)
    };
    found.into_iter().map(times).collect()
}

#[test]
fn live_speech_is_cut_at_pauses_however_it_arrives() {
    // The first pause is too short to end an utterance, and the sound at 9 seconds is a click.
    let speech = [(0.0, 2.0), (2.5, 4.0), (6.0, 7.0), (9.0, 9.02), (50.0, 52.0)];
    for (noise, piece) in [(0.0, 128), (1e-3, 4801), (0.03, usize::MAX)] {
        let found = utterances(&recording(52.0, noise, 0.3, &speech), piece);
        assert_eq!(found, [(0.0, 4.3), (5.7, 7.3), (49.7, 52.0)], "{noise}");
        assert_eq!(utterances(&recording(40.0, noise, 0.0, &[]), piece), []);
    }
    let found = utterances(&recording(45.0, 1e-3, 0.3, &[(0.0, 25.0), (25.1, 45.0)]), 1000);
    assert_eq!(found, [(0.0, 25.0), (25.0, 45.0)]);

    // A stream that starts with a loud syllable and then even speech has no noise floor yet.
    let mut even = tone(600.0, 16_000, count(1.2));
    even[count(0.1)..].iter_mut().for_each(|sample| *sample *= 0.3);
    even.resize(count(3.0), 0.0);
    assert_eq!(utterances(&even, 128), [(0.0, 1.5)]);
}

fn decode(file: &[u8]) -> Result<Vec<f32>> {
    let (mut decoder, mut samples) =
        (Decoder::new(Cursor::new(file.to_vec()), file.len() as u64)?, Vec::new());
    while decoder.read(&mut samples)? {}
    decoder.ensure_whole().map(|()| samples)
}

fn files(kind: &str) -> Vec<(String, Vec<u8>)> {
    let files = recorded("audio.json")[kind].as_object().unwrap().clone().into_iter();
    files.map(|(name, text)| (name, BASE64_STANDARD.decode(text.as_str().unwrap()).unwrap())).collect()
}

fn file(name: &str) -> Vec<u8> {
    ["files", "long_files"].into_iter().flat_map(files).find(|file| file.0 == name).unwrap().1
}

/// Where `u8.wav` states the size of its samples, which are its last 4,000 bytes.
fn data_size(wav: &mut [u8]) -> &mut [u8] {
    let end = wav.len() - 4000;
    &mut wav[end - 4..end]
}

#[test]
fn each_format_decodes_to_the_mean_of_its_channels() {
    for (name, file) in files("files") {
        let samples = decode(&file).unwrap();
        // Only these formats say where the encoder's padding starts.
        let is_exact = ["wav", "flac", "ogg", "opus"].iter().any(|format| name.ends_with(format));
        assert_close(samples.len() as f64, 4000.0, if is_exact { 1.0 } else { 500.0 }, &name);
        let middle = &samples[1000..2600];
        assert_close(rms(middle.iter().copied()) * 2f64.sqrt(), 0.4, 0.025, &name);
        let crossings = middle.windows(2).filter(|pair| (pair[0] < 0.0) != (pair[1] < 0.0)).count();
        assert_close(crossings as f64, 100.0, 1.0, &name);
    }
}

#[test]
fn no_audio_is_lost_to_a_wrong_length_or_to_channels_that_cancel() {
    assert!(decode(&file("tone.mp3").repeat(3)).unwrap().len() >= 3 * 4000);

    // A recorder that was stopped, before or after it first wrote the sizes; and sizes made up for a pipe.
    for stated in [0, 1000, 0x7fff_f000, u32::MAX] {
        let mut wav = file("u8.wav");
        data_size(&mut wav).copy_from_slice(&stated.to_le_bytes());
        let riff_size = stated.saturating_add(wav.len() as u32 - 4008);
        wav[4..8].copy_from_slice(&riff_size.to_le_bytes());
        assert_eq!(decode(&wav).unwrap(), decode(&file("u8.wav")).unwrap(), "{stated}");
    }
    for tag in [b"LIST", b"ID3\x04"] {
        assert_eq!(decode(&[&file("u8.wav")[..], tag, &[0; 100]].concat()).unwrap().len(), 4000);
    }

    let mut wav = file("u8.wav");
    let start = wav.len() - 2 * 2000;
    wav[start..].chunks_mut(2).for_each(|frame| frame[0] = frame[1].wrapping_neg());
    assert_close(rms(decode(&wav).unwrap().into_iter()) * 2f64.sqrt(), 0.8, 0.025, "opposite signs");
}

#[test]
fn a_file_that_may_have_lost_a_word_is_refused() {
    let mut wav = file("u8.wav");
    data_size(&mut wav).copy_from_slice(&32_000u32.to_le_bytes());
    wav[4..8].copy_from_slice(&33_000u32.to_le_bytes());
    assert_refused(decode(&wav), InvalidArgument, "of its 2.0 seconds could be read");
    for (name, file) in files("long_files") {
        assert!(decode(&file).unwrap().len() >= count(2.0), "{name}");
        assert_refused(decode(&file[..file.len() / 2]), InvalidArgument, "the audio file is cut short");
    }

    let with_hole = |bytes| {
        let mut mp3 = file("long.mp3");
        mp3[600..][..bytes].fill(0);
        decode(&mp3)
    };
    assert!((count(1.5)..count(2.0)).contains(&with_hole(150).unwrap().len()));
    assert_refused(with_hole(1000), InvalidArgument, "cut short or damaged");
}

#[test]
fn opus_drops_the_encoders_delay_in_each_container() {
    let in_ogg = decode(&file("tone.opus")).unwrap();
    for name in ["opus.webm", "opus.mp4"] {
        assert_eq!(decode(&file(name)).unwrap()[..3900], in_ogg[..3900], "{name}");
    }
    // It has the phase of the lossless file's tone, which a delay of 6.5 ms would turn by a quarter.
    let lossless = decode(&file("tone.flac")).unwrap();
    assert!(rms((1000..2600).map(|at| in_ogg[at] - lossless[at])) < 0.1);
}

#[test]
fn a_damaged_file_gives_what_it_has_or_a_typed_error() {
    assert_refused(decode(b""), InvalidArgument, "is empty");
    assert_refused(decode("Not audio. ".repeat(100).as_bytes()), InvalidArgument, "must be a WAV");
    let mut random = Random::new(1);
    for (_, file) in files("files") {
        for round in 0..40 {
            let mut damaged = file.clone();
            match round % 2 {
                0 => damaged.truncate(random.below(file.len())),
                _ => (0..4).for_each(|_| damaged[random.below(file.len())] = random.next_u64() as u8),
            }
            assert_eq!(
                decode(&damaged).map_or_else(|error| error.code, |_| InvalidArgument),
                InvalidArgument
            );
        }
    }
}
