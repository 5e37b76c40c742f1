//! What goes with a window: the caller's options, and what earlier windows left for it.

use minnow_engine::{Result, Token};
use serde_json::{Value, json};

use super::languages::code_for;
use crate::{Fields, Input, fields::UNBOUNDED};

#[derive(Clone, Debug, PartialEq)]
pub struct TranscribeOptions {
    /// One of Whisper's codes. Without it, the language is that of the first speech.
    pub language: Option<&'static str>,
    /// Whether the text is to be in English.
    pub translate: bool,
    /// Text that the model takes for what came before. It sets spellings and style.
    pub prompt: String,
    /// That of a window's first attempt.
    pub temperature: f32,
    /// Whether a poor attempt is followed by another, at a higher temperature.
    pub fallback: bool,
}

impl TranscribeOptions {
    #[inline(never)]
    pub fn from_json(options: &Value) -> Result<Self> {
        let mut fields = Fields::of_options(options)?;
        let language = |value: &Value| match value.as_str()? {
            "auto" | "" => Some(None),
            language => code_for(language).map(Some),
        };
        let options = Self {
            language: fields
                .read(
                    "language",
                    "the code of a language that Whisper knows, such as \"en\" or \"de\"",
                    language,
                )?
                .flatten(),
            translate: fields.flag("translate")?.unwrap_or(false),
            prompt: fields.text("prompt")?.unwrap_or_default().into(),
            temperature: fields.number("temperature", 0.0..=1.0)?.unwrap_or(0.0),
            fallback: fields.flag("fallback")?.unwrap_or(true),
        };
        fields.finish().map(|()| options)
    }
}

/// The default is that of the first window.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct TranscriptState {
    /// Where the window starts, in samples.
    pub offset: u64,
    /// The language that an earlier window was found to be in.
    pub language: Option<String>,
    /// The latest tokens, which prompt the window so that a sentence carries on.
    pub previous: Vec<Token>,
}

impl TranscriptState {
    #[inline(never)]
    pub fn from_json(state: &Value) -> Result<Self> {
        let mut fields = Fields::of_options(state)?;
        let state = Self {
            offset: fields.whole("offset", 0..=UNBOUNDED)?.unwrap_or(0) as u64,
            language: fields.text("language")?.map(str::to_owned),
            previous: fields.raw("tokens").map(Input::token_ids).transpose()?.unwrap_or_default(),
        };
        fields.finish().map(|()| state)
    }

    pub fn to_json(&self) -> Value {
        json!({ "offset": self.offset, "language": self.language, "tokens": self.previous })
    }
}
