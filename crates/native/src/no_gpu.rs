//! Replaces the `gpu` module in a build without the feature `gpu`, which behaves as a machine with no adapter.

use std::path::Path;

use minnow_cpu::Pool;
use minnow_engine::{Error, Result, error, gguf::Header};
use minnow_runtime::{GpuFactory, LoadOptions, Model};
use serde_json::Value;

use crate::parity::Candidate;

fn unavailable() -> Error {
    error!(BackendUnavailable, "this build has no GPU back end; build it with the feature `gpu`")
}

pub fn open(_header: &Header, _options: &LoadOptions, _pool: &Pool) -> Result<GpuFactory> {
    Err(unavailable())
}

pub fn open_untuned() -> Result<GpuFactory> {
    Err(unavailable())
}

pub fn tune(_header: &Header) -> Result<Value> {
    Err(unavailable())
}

pub fn write_shaders(_header: &Header, _folder: &Path) -> Result<Value> {
    Err(unavailable())
}

pub fn parity_candidates() -> Result<(String, Vec<Candidate>)> {
    Err(unavailable())
}

pub fn profile(_model: &mut Model, _results: &[Value]) -> Result<Value> {
    Ok(Value::Null)
}
