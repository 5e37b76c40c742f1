//! Fetches, converts, shrinks, trains, evaluates and times models. Native only.

pub mod bench;
pub mod convert;
pub mod corpus;
pub mod devices;
pub mod download;
pub mod eval;
pub mod files;
pub mod finetune;
pub mod gradient;
pub mod grammars;
pub mod inspect;
pub mod keys;
mod lock;
pub mod manifest;
pub mod math;
pub mod merge;
pub mod open;
pub mod original;
pub mod overwrite;
pub mod parity;
pub mod pass;
pub mod prune;
pub mod quantize;
pub mod safetensors;
pub mod session;
pub mod split;
pub mod system;

/// Hears what is being done, how much of it is finished, and of how much. A total of 0 is unknown.
/// What follows a tab in the label may change while the task stays the same.
pub type Progress<'a> = &'a mut dyn FnMut(&str, u64, u64);
