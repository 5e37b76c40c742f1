//! The flags of `minnow transcribe`.

use std::path::PathBuf;

use clap::{Args, ValueEnum};

use super::{Device, ModelName};

#[derive(Args)]
pub struct Transcribe {
    #[command(flatten)]
    pub model: ModelName,
    /// A WAV, MP3, FLAC, Ogg Vorbis or AAC (M4A) file, or - for standard input
    pub audio: PathBuf,
    /// [default: text, or json with --json]
    #[arg(long, value_enum, conflicts_with = "json")]
    pub format: Option<TranscriptFormat>,
    /// The language that is spoken, such as en or de [default: that of the first speech]
    #[arg(long, value_name = "CODE")]
    pub language: Option<String>,
    /// Write the text in English
    #[arg(long)]
    pub translate: bool,
    /// Text that shows how to spell names and terms
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    pub prompt: Option<String>,
    /// From 0 to 1. A poor result is decoded again at a higher one [default: 0]
    #[arg(long, value_name = "T")]
    pub temperature: Option<f64>,
    /// Never decode a poor result again
    #[arg(long)]
    pub no_fallback: bool,
    #[command(flatten)]
    pub device: Device,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum TranscriptFormat {
    Text,
    Json,
    Srt,
    Vtt,
}
