//! Decides what to compute. It has no I/O, clock or threads, so it is the same on every target.
//!
//! GGUF metadata becomes a [`spec::ModelSpec`], the spec becomes a [`plan::Plan`], and a
//! [`backend::Backend`] runs that plan on each [`backend::Batch`] that the scheduler makes.

#![no_std]
#![forbid(unsafe_code)]

extern crate alloc;

pub mod activation;
pub mod adapter;
pub mod arch;
pub mod backend;
pub mod cache;
mod error;
pub mod format;
pub mod generation;
pub mod gguf;
pub mod pages;
pub mod plan;
pub mod reference;
pub mod rope;
pub mod scheduler;
pub mod spec;
pub mod tokenizer;
pub mod weights;

pub use error::{Error, ErrorCode, Result, try_filled};

/// An index into a model's vocabulary.
pub type Token = u32;

#[doc(hidden)]
pub use alloc::format as __format;
