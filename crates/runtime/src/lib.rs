//! The inference runtime that the npm package and the `minnow` command share: it loads a model, applies its chat
//! template, and runs requests with continuous batching.
//!
//! It does no I/O and starts no thread. The host (`minnow-wasm` or `minnow-native`) reads files, supplies the clock
//! and the back ends, and calls [`Model::step`]. Options arrive as JSON, so both hosts share one set of checks.
//!
//! # The path of a request
//!
//! 1. **Load** (`load/`). The host feeds a [`Loader`] the bytes that it asks for. The loader parses the GGUF header,
//!    chooses how many layers to offload to the GPU (`placement.rs`) and how long a context fits (`memory.rs`), and
//!    streams the weights into a back end. The result is a [`LoadedModel`], which [`Model::new`] takes.
//! 2. **Parse** (`decode/request.rs`). [`Request::from_json`] validates the input and the options. A request in
//!    OpenAI's format is first translated by `openai/request.rs`.
//! 3. **Build the prompt** (`chat/`). [`Model::start`] renders the chat template, tokenizes the result, and drops
//!    the oldest turns if they do not fit (`prompt.rs`). For structured output or tool calls it also writes a
//!    grammar (`reply_format.rs`), which the host's [`GrammarCompiler`] compiles.
//! 4. **Queue** (`decode/model/admission.rs`). The prompt goes to the engine's scheduler, which reuses whatever the
//!    prefix cache already holds of it.
//! 5. **Prefill and decode** (`decode/model/batches.rs`). Each [`Model::step`] submits a batch or polls one. When a
//!    batch completes, each sequence in it samples a token, or several with speculative decoding
//!    (`decode/speculative/`).
//! 6. **Stream** (`decode/active_request.rs`). The text so far is split into reasoning, answer and tool calls, and
//!    what is new becomes [`Event`]s. The last is [`Event::Done`], with the [`Reply`].
//!
//! A message's images reach the template as parts, and each placeholder that it writes becomes a picture's markers and
//! tiles (`chat/placeholders.rs`). The tiles are encoded in slices between batches (`decode/vision.rs`).
//!
//! [`Model::start_scoring`] takes the same path for `score` and `classify`, but samples nothing (`decode/scores.rs`).
//! [`Model::start_pooling`] runs a search model's texts, to embed or to rerank them (`decode/pooling.rs`).
//! [`Model::start_window`] transcribes 30 seconds of audio with a speech model (`speech/`).
//! Between turns, `kv_store/` can save a conversation's KV cache to a file and restore it.
//!
//! ```
//! use minnow_runtime::{Clock, Devices, LoadOptions, Loader, Model, Request};
//! use serde_json::json;
//!
//! fn greet(gguf: &[u8], devices: Devices, clock: Clock) -> minnow_engine::Result<String> {
//!     let options = LoadOptions::default();
//!     let loaded = Loader::load_slices(&[gguf], options.clone(), devices, |_| {})?;
//!     let mut model = Model::new(loaded, &options, clock);
//!     let request = Request::from_json(&json!("Hello!"), &json!({ "maxTokens": 32 }), 0)?;
//!     Ok(model.generate(0, request, |_piece| Ok(()))?.text)
//! }
//! ```

mod chat;
mod decode;
mod fields;
mod kv_store;
mod load;
pub mod openai;
pub mod option_names;
mod options;
pub mod speech;

pub use chat::{ChatTemplate, Conversation, Image, ImageSource, Message, ToolCall, history};
pub use decode::{
    constraint::{GrammarCompiler, OutputConstraint},
    model::{Admitted, Clock, Event, Model, RequestId},
    pooling::PoolingRequest,
    reply::{Reply, SpeculationStats},
    request::{Input, Request},
    reranker::Reranker,
    scores::{ScoreKind, ScoreRequest},
};
pub use fields::{Fields, parse_json};
pub use kv_store::{Storage, is_cache_file};
pub use load::{
    estimate::Estimate,
    header_validator::HeaderValidator,
    hub,
    loaded_model::LoadedModel,
    loader::Loader,
    memory::DEFAULT_CONTEXT,
    placement::{CpuFactory, Devices, GpuFactory, Host, Placement},
    projector::{ProjectorLoader, max_image_tokens},
    stored_table::{RowReader, RowReaderFactory, TableLocation},
    tuning, urls,
    weight_reads::ReadRequest,
};
pub use options::{BackendChoice, DraftSource, EmbedOptions, LoadOptions, TokenizeOptions};
