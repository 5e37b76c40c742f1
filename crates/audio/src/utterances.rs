//! Cuts live audio into utterances, at its pauses.

use std::{mem, ops::Range};

use minnow_engine::speech::{SAMPLE_RATE, WINDOW_SAMPLES};

use crate::levels::{BLOCK, blocks_above, level, loudest, noise_floor, threshold};

pub const DEFAULT_PAUSE_SECONDS: f32 = 0.7;

const WINDOW_BLOCKS: usize = WINDOW_SAMPLES / BLOCK;

/// The noise floor is that of the last 10 seconds, so that it follows a change in the room.
const HISTORY_BLOCKS: usize = 100;

/// What is this many dB below an utterance's loudest block, such as a breath, does not prolong it.
const SPEECH_RANGE: f32 = 30.0;

/// The blocks of silence kept on each side of an utterance.
const MARGIN_BLOCKS: usize = 3;

/// A sound that is shorter is a click, and not a word.
const MIN_SOUND_BLOCKS: usize = 2;

/// While nothing is heard, this many blocks are still held. If a stream starts in the middle of speech, that stands
/// out only once something quieter has come. For the same reason, no pause counts in a stream's first so many.
const HELD_BLOCKS: usize = 20;

/// Speech with no pause is cut at the quietest of a window's last blocks.
const CUT_BLOCKS: usize = 80;

#[derive(Clone, Debug)]
pub struct Utterance {
    /// In samples since the stream began.
    pub start: u64,
    /// No more than a window.
    pub samples: Vec<f32>,
}

pub struct UtteranceCutter {
    pause_blocks: usize,
    /// Where `samples` start in the stream.
    start: u64,
    samples: Vec<f32>,
    /// One for each whole block of `samples`.
    levels: Vec<f32>,
    /// The stream's latest levels.
    history: Vec<f32>,
}

impl UtteranceCutter {
    /// An utterance ends with a pause of `pause_seconds`.
    pub fn new(pause_seconds: f32) -> Self {
        let pause_blocks = ((pause_seconds * (SAMPLE_RATE / BLOCK) as f32).round() as usize).max(1);
        Self { pause_blocks, start: 0, samples: Vec::new(), levels: Vec::new(), history: Vec::new() }
    }

    /// Takes 16 kHz mono samples, and returns the utterances that they end.
    pub fn push(&mut self, mut samples: &[f32]) -> Vec<Utterance> {
        let mut ended = Vec::new();
        while let Some((rest_of_block, later)) = samples.split_at_checked(BLOCK - self.samples.len() % BLOCK)
        {
            self.samples.extend(rest_of_block);
            ended.extend(self.end_block());
            samples = later;
        }
        self.samples.extend(samples);
        ended
    }

    /// The utterance that has begun and not ended.
    pub fn current(&self) -> Option<Utterance> {
        self.sound().and_then(|sound| self.utterance(sound, self.samples.len()))
    }

    /// Ends the stream, and returns its last utterance.
    pub fn finish(&mut self) -> Option<Utterance> {
        let last = self.current();
        self.start += mem::take(&mut self.samples).len() as u64;
        self.levels.clear();
        last
    }

    /// The held blocks from the first sound to the last. All are judged anew, as the noise floor becomes known.
    fn sound(&self) -> Option<Range<usize>> {
        let above_noise = threshold(noise_floor(&self.history, 10));
        blocks_above(&self.levels, above_noise.max(loudest(&self.levels) - SPEECH_RANGE))
    }

    /// `end` is in samples.
    fn utterance(&self, sound: Range<usize>, end: usize) -> Option<Utterance> {
        let start = sound.start.saturating_sub(MARGIN_BLOCKS) * BLOCK;
        (sound.len() >= MIN_SOUND_BLOCKS && start < end).then(|| Utterance {
            start: self.start + start as u64,
            samples: self.samples[start..end].to_vec(),
        })
    }

    fn end_block(&mut self) -> Option<Utterance> {
        let latest = level(&self.samples[self.samples.len() - BLOCK..]);
        self.levels.push(latest);
        self.history.push(latest);
        self.history.drain(..self.history.len().saturating_sub(HISTORY_BLOCKS));
        let held = self.levels.len();
        let Some(sound) = self.sound() else {
            self.release(held.saturating_sub(HELD_BLOCKS));
            return None;
        };
        let end = if held - sound.end >= self.pause_blocks && self.history.len() >= HELD_BLOCKS {
            held.min(sound.end + MARGIN_BLOCKS)
        } else if held == WINDOW_BLOCKS {
            (held - CUT_BLOCKS..held).min_by(|&a, &b| self.levels[a].total_cmp(&self.levels[b]))?
        } else {
            self.release(sound.start.saturating_sub(HELD_BLOCKS));
            return None;
        };
        let utterance = self.utterance(sound, end * BLOCK);
        self.release(end);
        utterance
    }

    fn release(&mut self, blocks: usize) {
        self.start += (blocks * BLOCK) as u64;
        self.samples.drain(..blocks * BLOCK);
        self.levels.drain(..blocks);
    }
}
