//! Replaces the `gpu` module in a build without the feature `gpu`, which behaves as a machine with no adapter.

use minnow_engine::{Error, Result, error};
use minnow_runtime::{GpuFactory, Model};
use serde_json::Value;

use crate::parity::Candidate;

fn unavailable() -> Error {
    error!(BackendUnavailable, "this build has no GPU back end; build it with the feature `gpu`")
}

pub fn open(_allows_software: bool) -> Result<GpuFactory> {
    Err(unavailable())
}

pub fn parity_candidates() -> Result<(String, Vec<Candidate>)> {
    Err(unavailable())
}

pub fn profile(_model: &mut Model, _results: &[Value]) -> Result<Value> {
    Ok(Value::Null)
}
