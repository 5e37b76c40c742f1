//! The OpenAI-compatible API, which the npm package and the command's server share. Each host only moves bytes.
//!
//! [`Route::find`] says what an HTTP request asks for, and [`ModelList`] which model answers. A [`Responder`]
//! reads a request for text and writes its events, in the format of `completions/` or of `responses/`.
//! A [`SearchResponder`] does the same for embeddings and reranking, and `speech.rs` for audio. A failure becomes
//! an [`ApiError`].

mod completions;
mod error;
mod models;
mod options;
mod responder;
mod responses;
mod routes;
mod search;
mod speech;

pub use self::{
    error::ApiError,
    models::{ModelKind, ModelList},
    responder::{Responder, Stamp},
    routes::{
        Endpoint, MAX_AUDIO_BODY, Route, SearchEndpoint, SpeechEndpoint, TextEndpoint, default_max_body,
        parse_body,
    },
    search::SearchResponder,
    speech::{TranscriptFormat, read_speech_form, speech_response},
};
