//! The API's paths, and what answers each.

use minnow_engine::error;
use serde_json::{Value, json};

use super::{ApiError, ModelKind, ModelList};

/// The most bytes in a request, unless a server is told otherwise.
pub fn default_max_body(takes_images: bool) -> usize {
    if takes_images { 32_000_000 } else { 4_000_000 }
}

/// The same for a request that has an audio file: about 100 minutes of MP3.
pub const MAX_AUDIO_BODY: usize = 100_000_000;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum TextEndpoint {
    ChatCompletions,
    Completions,
    Responses,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SearchEndpoint {
    Embeddings,
    Rerank,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SpeechEndpoint {
    Transcriptions,
    Translations,
}

/// A route that runs a model.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Endpoint {
    Text(TextEndpoint),
    Search(SearchEndpoint),
    /// Its body is a multipart form, and not JSON.
    Speech(SpeechEndpoint),
}

/// Each with its path, and its name in the npm package.
const ENDPOINTS: [(Endpoint, &str, &str); 7] = [
    (Endpoint::Text(TextEndpoint::ChatCompletions), "/v1/chat/completions", "chat"),
    (Endpoint::Text(TextEndpoint::Completions), "/v1/completions", "text"),
    (Endpoint::Text(TextEndpoint::Responses), "/v1/responses", "responses"),
    (Endpoint::Search(SearchEndpoint::Embeddings), "/v1/embeddings", "embeddings"),
    (Endpoint::Search(SearchEndpoint::Rerank), "/v1/rerank", "rerank"),
    (Endpoint::Speech(SpeechEndpoint::Transcriptions), "/v1/audio/transcriptions", "transcriptions"),
    (Endpoint::Speech(SpeechEndpoint::Translations), "/v1/audio/translations", "translations"),
];

impl Endpoint {
    pub fn named(name: &str) -> Option<Self> {
        ENDPOINTS.iter().find(|(.., known)| *known == name).map(|&(endpoint, ..)| endpoint)
    }

    pub fn name(self) -> &'static str {
        ENDPOINTS.iter().find(|(endpoint, ..)| *endpoint == self).map_or("", |(.., name)| name)
    }

    pub fn model_kind(self) -> ModelKind {
        match self {
            Self::Text(_) => ModelKind::Chat,
            Self::Search(SearchEndpoint::Embeddings) => ModelKind::Embedding,
            Self::Search(SearchEndpoint::Rerank) => ModelKind::Rerank,
            Self::Speech(_) => ModelKind::Speech,
        }
    }
}

pub enum Route {
    /// The request needs no model, and this is the response's body.
    Answered(Value),
    Endpoint(Endpoint),
}

impl Route {
    /// `path` is percent-encoded, and has no query.
    pub fn find(method: &str, path: &str, models: &ModelList) -> Result<Self, ApiError> {
        let endpoint = ENDPOINTS.iter().find(|(_, known, _)| *known == path);
        match (method, path, endpoint) {
            ("OPTIONS", ..) => Ok(Self::Answered(json!({}))),
            ("GET", "/health", _) => Ok(Self::Answered(json!({ "status": "ok" }))),
            ("GET", "/v1/models", _) => Ok(Self::Answered(models.to_json())),
            ("POST", _, Some(&(endpoint, ..))) => Ok(Self::Endpoint(endpoint)),
            _ => match path.strip_prefix("/v1/models/") {
                Some(name) if method == "GET" => models.describe(&percent_decode(name)).map(Self::Answered),
                _ => Err(not_found(method, path)),
            },
        }
    }
}

fn not_found(method: &str, path: &str) -> ApiError {
    let advice = if path.starts_with("/v1/responses/") || path.starts_with("/v1/conversations") {
        "responses and conversations are not stored, so send the whole conversation in each request".into()
    } else {
        let paths = ENDPOINTS.map(|(_, path, _)| path).join(", ");
        format!("the API's routes are POST {paths}; GET /v1/models, /health")
    };
    ApiError::new(404, "not_found", format!("there is no {method} {path}; {advice}"))
}

fn percent_decode(text: &str) -> String {
    let mut bytes = Vec::new();
    let mut rest = text.as_bytes();
    while let [first, after @ ..] = rest {
        let digit = |at: usize| char::from(*after.get(at)?).to_digit(16);
        let (byte, length) = match (first, digit(0), digit(1)) {
            (b'%', Some(high), Some(low)) => ((high << 4 | low) as u8, 3),
            _ => (*first, 1),
        };
        bytes.push(byte);
        rest = &rest[length..];
    }
    String::from_utf8_lossy(&bytes).into_owned()
}

pub fn parse_body(bytes: &[u8]) -> minnow_engine::Result<Value> {
    let not_json = |cause: &dyn std::fmt::Display| error!(InvalidArgument, "the body is not JSON: {cause}");
    let text = str::from_utf8(bytes).map_err(|cause| not_json(&cause))?;
    serde_json::from_str(text.strip_prefix('\u{feff}').unwrap_or(text)).map_err(|cause| not_json(&cause))
}
