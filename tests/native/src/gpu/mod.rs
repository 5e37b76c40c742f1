//! The GPU back end, on whatever adapter wgpu finds. `npm test` installs a software one where it can.

mod faults;
mod kernels;
mod long_texts;
mod requests;
mod sampling;
mod search;
mod serving;
mod translation;
mod tuner;
mod whisper;

use minnow_engine::Result;
use minnow_gpu::{Device, Features};
use minnow_native::{devices::wait, system::now_ms};
use minnow_runtime::{Devices, GpuFactory, LoadOptions, Loader, Model};
use serde_json::Value;

use crate::support::cpu;

/// Opens an adapter. A test that calls this must be ignored where `cfg(lacks_gpu)` holds.
fn open(features: Features) -> Device {
    wait(Device::open(features, true)).unwrap()
}

// `npm test` runs these two first, to learn which of the others this machine can run.

#[test]
#[cfg_attr(lacks_gpu, ignore = "it needs a GPU adapter")]
fn there_is_an_adapter() {
    assert!(!open(Features::default()).name().is_empty());
}

#[test]
#[cfg_attr(lacks_subgroups, ignore = "it needs a GPU adapter with subgroups")]
fn the_adapter_has_subgroups() {
    assert!(open(Features::ALL).features.subgroups);
}

fn load_on(gpu: GpuFactory, file: &[u8], options: Value) -> Result<Model> {
    let options = LoadOptions::from_json(&options)?;
    let loaded =
        Loader::load_slices(&[file], options.clone(), Devices { cpu: cpu(1), gpu: Ok(gpu) }, |_| ())?;
    Ok(Model::new(loaded, &options, now_ms))
}
