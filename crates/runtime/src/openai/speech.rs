//! Reads the form of a request to transcribe or to translate audio, and writes its response. The host parses the
//! multipart body, and decodes the file.

use minnow_engine::{Result, ensure};
use serde_json::{Value, json};

use super::{SpeechEndpoint, options::ignore_bookkeeping};
use crate::{
    Fields,
    fields::one_or_more,
    speech::{Segment, SubtitleFormat, TranscribeOptions, Transcript, languages::name_of},
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum TranscriptFormat {
    Json,
    Text,
    VerboseJson,
    Subtitles(SubtitleFormat),
}

const FORMATS: [(TranscriptFormat, &str); 5] = [
    (TranscriptFormat::Json, "json"),
    (TranscriptFormat::Text, "text"),
    (TranscriptFormat::VerboseJson, "verbose_json"),
    (TranscriptFormat::Subtitles(SubtitleFormat::Srt), "srt"),
    (TranscriptFormat::Subtitles(SubtitleFormat::Vtt), "vtt"),
];

impl TranscriptFormat {
    pub fn named(name: &str) -> Option<Self> {
        FORMATS.iter().find(|entry| entry.1 == name).map(|entry| entry.0)
    }

    pub fn name(self) -> &'static str {
        FORMATS.iter().find(|entry| entry.0 == self).map_or("", |entry| entry.1)
    }
}

/// `form` has the text of each field but the file, and a list for one that is repeated. Returns the options, as
/// [`TranscribeOptions::from_json`] takes them. An unsupported field is an error that names it.
#[inline(never)]
pub fn read_speech_form(endpoint: SpeechEndpoint, form: &Value) -> Result<(Value, TranscriptFormat)> {
    let mut fields = Fields::new(form, "the request", "field")?;
    ignore_bookkeeping(&mut fields);
    fields.text("model")?;
    // A form has only text. What is not JSON stays text, for the error to show.
    let parsed =
        |value: &Value| value.as_str().and_then(|text| text.parse().ok()).unwrap_or_else(|| value.clone());
    let options = json!({
        "language": fields.raw("language"),
        "prompt": fields.raw("prompt"),
        "temperature": fields.raw("temperature").map(parsed),
        "translate": endpoint == SpeechEndpoint::Translations,
    });
    let format = fields.choice("response_format", &FORMATS.map(|entry| entry.1))?;
    for name in ["timestamp_granularities[]", "timestamp_granularities"] {
        fields.read(name, "\"segment\", since words have no times", |value| {
            one_or_more(value, |granularity| (granularity == "segment").then_some(()))
        })?;
    }
    let is_streamed = fields.raw("stream").map(parsed).is_some_and(|stream| stream != false);
    ensure!(!is_streamed, InvalidArgument, "stream is not supported for audio");
    fields.finish()?;
    TranscribeOptions::from_json(&options)?;
    Ok((options, format.and_then(TranscriptFormat::named).unwrap_or(TranscriptFormat::Json)))
}

fn verbose_segment((id, segment): (usize, &Segment)) -> Value {
    json!({
        "id": id,
        // A place to decode it from, in frames of the spectrogram.
        "seek": (segment.start * 100.0) as u64,
        "start": segment.start,
        "end": segment.end,
        "text": segment.text,
        "tokens": segment.tokens,
        "temperature": segment.temperature,
        "avg_logprob": segment.avg_logprob,
        "compression_ratio": segment.compression_ratio,
        "no_speech_prob": segment.no_speech_probability,
    })
}

/// The response's content type and body.
#[inline(never)]
pub fn speech_response(
    endpoint: SpeechEndpoint,
    format: TranscriptFormat,
    transcript: &Transcript,
) -> (&'static str, String) {
    let Transcript { text, language, duration, segments } = transcript;
    let body = match format {
        TranscriptFormat::Text => return ("text/plain; charset=utf-8", format!("{text}\n")),
        TranscriptFormat::Subtitles(format @ SubtitleFormat::Srt) => {
            return ("text/plain; charset=utf-8", format.write(segments));
        }
        TranscriptFormat::Subtitles(format) => return ("text/vtt; charset=utf-8", format.write(segments)),
        TranscriptFormat::Json => json!({ "text": text }),
        TranscriptFormat::VerboseJson => {
            // It names the language of the text, and not that of the speech.
            let (task, language) = match endpoint {
                SpeechEndpoint::Transcriptions => ("transcribe", language.as_deref().unwrap_or_default()),
                SpeechEndpoint::Translations => ("translate", "en"),
            };
            json!({
                "task": task,
                "language": name_of(language),
                "duration": duration,
                "text": text,
                "segments": segments.iter().enumerate().map(verbose_segment).collect::<Value>(),
            })
        }
    };
    ("application/json", body.to_string())
}
