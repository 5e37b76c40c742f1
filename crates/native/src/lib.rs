//! The native host: the I/O that the runtime leaves to its caller, for a process outside a browser.
//!
//! [`open::ModelFiles`] is the way in. It resolves a path, URL or `hf:` name, downloads what is missing, maps the
//! files and loads them onto this machine's CPU or GPU. [`session`] keeps a chat and its KV cache on disk.
//! [`audio`] reads a file for a speech model.
//! [`inspect`], [`bench`](mod@bench) and [`parity`] describe, time and check a model.

pub mod audio;
pub mod bench;
pub mod devices;
pub mod download;
pub mod files;
#[cfg_attr(not(feature = "gpu"), path = "no_gpu.rs")]
mod gpu;
pub mod grammars;
pub mod host;
pub mod inspect;
mod lock;
pub mod open;
pub mod parity;
pub mod pictures;
pub mod session;
pub mod system;

/// A progress callback, given `(label, done, total)`. A total of 0 means unknown. The label names the task. After a
/// tab it may carry details, such as the current loss, which can change without starting a new task.
pub type Progress<'a> = &'a mut dyn FnMut(&str, u64, u64);
