//! Fetches, converts, evaluates and times models. Native only.

pub mod bench;
pub mod convert;
pub mod devices;
pub mod download;
pub mod eval;
pub mod files;
pub mod grammars;
pub mod inspect;
pub mod keys;
pub mod manifest;
pub mod open;
pub mod parity;
pub mod safetensors;
pub mod session;
pub mod split;
pub mod system;

/// Hears what is being done, how much of it is finished, and of how much. A total of 0 is unknown.
pub type Progress<'a> = &'a mut dyn FnMut(&str, u64, u64);
