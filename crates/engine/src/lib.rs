//! The core of Minnow, which decides what to compute. It has no I/O, clock or threads, so it behaves the same
//! on every target.
//!
//! GGUF metadata becomes a [`spec::ModelSpec`], the spec becomes a [`plan::Plan`] (the compute graph), and a
//! [`backend::Backend`] runs that plan on each [`batch::Batch`] that the [`scheduler`] makes. Then
//! [`generation`] samples tokens from the logits, and turns them into text.
//!
//! The modules form four layers. A module imports only from the layers before its own, and from the modules
//! before it in its own layer, so there are no cycles.
//!
//! | Layer | Modules |
//! |---|---|
//! | 1. Formats and GGUF | `error`, [`random`], [`mod@format`], [`gguf`], [`weights`], [`tokenizer`] |
//! | 2. Spec and plan | [`activation`], [`rope`], [`kv_type`], [`lora`], [`spec`], [`plan`], [`arch`] |
//! | 3. KV cache and batch | [`limits`], [`kv_cache`], [`batch`], [`backend`], [`mod@reference`] |
//! | 4. Scheduler and sampler | [`scheduler`], [`generation`], [`encoder`], [`vision`], [`whisper`] |
//!
//! Shapes in comments are row-major, so `[rows, hidden_size]` is `rows` vectors of `hidden_size` values. A
//! row of a batch is one token, and a weight matrix is `[out_features, in_features]`.

#![no_std]
#![forbid(unsafe_code)]

extern crate alloc;

pub mod activation;
pub mod arch;
pub mod backend;
pub mod batch;
pub mod encoder;
mod error;
pub mod format;
pub mod generation;
pub mod gguf;
pub mod kv_cache;
pub mod kv_type;
pub mod limits;
pub mod lora;
pub mod plan;
pub mod random;
pub mod reference;
pub mod rope;
pub mod sampling;
pub mod scheduler;
pub mod spec;
pub mod speech;
pub mod tokenizer;
pub mod tuning;
pub mod vision;
pub mod weights;
pub mod whisper;

pub use error::{Error, ErrorCode, Result, try_filled};

/// An index into a model's vocabulary.
pub type Token = u32;

#[doc(hidden)]
pub use alloc::format as __format;
