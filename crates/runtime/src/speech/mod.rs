//! Transcription with Whisper, a window at a time.
//!
//! The host holds the audio. It gives [`Model::start_window`](crate::Model::start_window) the next window, and gets a
//! [`WindowResult`]: the segments, how far to advance, and the [`TranscriptState`] to send with the next. So memory
//! does not grow with the audio, and the model holds nothing between windows.
//!
//! For a window, `decoder.rs` reads the language from the first logits, and then makes attempts at the text
//! (`attempt.rs`) under Whisper's rules for timestamps (`logit_rules.rs`), until one is good enough. `segments.rs` cuts
//! that one at its timestamps.

mod attempt;
pub(crate) mod decoder;
pub(crate) mod languages;
mod logit_rules;
mod options;
mod segments;
mod subtitles;
mod transcript;

pub use self::{
    options::{TranscribeOptions, TranscriptState},
    subtitles::SubtitleFormat,
    transcript::{Segment, Transcript, WindowResult},
};
