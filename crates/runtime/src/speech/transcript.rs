//! The results of a transcription: of one window, and of them all.

use minnow_engine::{Result, Token, error, speech::SAMPLE_RATE};
use serde_json::{Value, json};

use super::TranscriptState;
use crate::Input;

/// Rounded down to a millisecond, so that no time is past the audio's end.
pub(super) fn seconds(samples: u64) -> f64 {
    (samples / (SAMPLE_RATE as u64 / 1000)) as f64 / 1000.0
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Segment {
    /// In seconds from the start of the audio.
    pub start: f64,
    pub end: f64,
    /// It is trimmed, and never empty.
    pub text: String,
    /// With its timestamps.
    pub tokens: Vec<Token>,
    /// This and the rest are those of its window.
    pub temperature: f64,
    pub avg_logprob: f64,
    pub compression_ratio: f64,
    pub no_speech_probability: f64,
}

impl Segment {
    pub fn to_json(&self) -> Value {
        json!({
            "start": self.start,
            "end": self.end,
            "text": self.text,
            "tokens": self.tokens,
            "temperature": self.temperature,
            "avgLogprob": self.avg_logprob,
            "compressionRatio": self.compression_ratio,
            "noSpeechProbability": self.no_speech_probability,
        })
    }

    fn from_json(segment: &Value) -> Option<Self> {
        let number = |name: &str| segment[name].as_f64();
        Some(Self {
            start: number("start")?,
            end: number("end")?,
            text: segment["text"].as_str()?.into(),
            tokens: Input::token_ids(&segment["tokens"]).ok()?,
            temperature: number("temperature")?,
            avg_logprob: number("avgLogprob")?,
            compression_ratio: number("compressionRatio")?,
            no_speech_probability: number("noSpeechProbability")?,
        })
    }
}

#[derive(Clone, Debug)]
pub struct WindowResult {
    /// It keeps the space before it, if its language puts one between words.
    pub text: String,
    pub segments: Vec<Segment>,
    /// How many samples the segments account for. The next window starts after them.
    pub advance: usize,
    pub state: TranscriptState,
}

impl WindowResult {
    #[inline(never)]
    pub fn to_json(&self) -> Value {
        json!({
            "text": self.text,
            "language": self.state.language,
            "segments": self.segments.iter().map(Segment::to_json).collect::<Value>(),
            "advance": self.advance,
            "state": self.state.to_json(),
        })
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Transcript {
    pub text: String,
    /// Absent if none was given, and no speech was heard.
    pub language: Option<String>,
    /// In seconds.
    pub duration: f64,
    pub segments: Vec<Segment>,
}

impl Transcript {
    pub fn add(&mut self, window: &WindowResult) {
        self.text += if self.text.is_empty() { window.text.trim_start() } else { &window.text };
        self.language.clone_from(&window.state.language);
        self.duration = seconds(window.state.offset);
        self.segments.extend_from_slice(&window.segments);
    }

    /// The `Transcript` of the npm package.
    pub fn to_json(&self) -> Value {
        let segments = self.segments.iter().map(Segment::to_json).collect::<Value>();
        json!({ "text": self.text, "language": self.language, "duration": self.duration, "segments": segments })
    }

    #[inline(never)]
    pub fn from_json(transcript: &Value) -> Result<Self> {
        let read = || {
            Some(Self {
                text: transcript["text"].as_str()?.into(),
                language: transcript["language"].as_str().map(str::to_owned),
                duration: transcript["duration"].as_f64()?,
                segments: transcript["segments"]
                    .as_array()?
                    .iter()
                    .map(Segment::from_json)
                    .collect::<Option<_>>()?,
            })
        };
        read().ok_or_else(|| error!(Internal, "the transcript is malformed"))
    }
}
