//! The GPU back end, on whatever adapter wgpu finds. `npm test` installs a software one where it can.

mod faults;
mod kernels;
mod requests;
mod serving;
mod translation;

use std::io::Write;

use minnow_engine::Result;
use minnow_gpu::{Device, Features};
use minnow_runtime::{Devices, LoadOptions, Loader, MakeGpu, Model};
use minnow_toolkit::{devices::wait, system::now_ms};
use serde_json::Value;

use crate::support::cpu;

/// Without an adapter, this says so past the harness's capture.
fn open(features: Features) -> Option<Device> {
    let cause = match wait(Device::open(features, true)) {
        Ok(device) => return Some(device),
        Err(cause) => cause,
    };
    assert!(std::env::var_os("MINNOW_TEST_NEEDS_GPU").is_none(), "{cause}");
    writeln!(std::io::stderr(), "SKIPPED {}: {cause}", std::thread::current().name()?).ok()?;
    None
}

fn load_on(gpu: MakeGpu, file: &[u8], options: Value) -> Result<Model> {
    let options = LoadOptions::from_json(&options)?;
    let parts = Loader::load_slices(&[file], options.clone(), Devices { cpu: cpu(1), gpu: Ok(gpu) }, |_| ())?;
    Ok(Model::new(parts, &options, now_ms))
}
