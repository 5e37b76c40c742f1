//! Everything in this crate that needs wgpu. Without the feature `gpu`, `no_gpu.rs` replaces this module.

mod profile;
mod tuning;

use std::{pin::pin, task::Context};

use minnow_engine::{Result, backend::block_on};
use minnow_gpu::{Device, Features, Gpu};
use minnow_runtime::GpuFactory;

pub use self::{
    profile::profile,
    tuning::{open, tune, write_shaders},
};
use crate::parity::Candidate;

/// Runs one of the GPU crate's futures to completion. Natively they block when polled, so no executor is needed.
pub fn wait<T>(future: impl Future<Output = T>) -> T {
    let mut future = pin!(future);
    block_on(|waker| future.as_mut().poll(&mut Context::from_waker(waker)))
}

/// A factory of back ends that run on `device`.
pub fn gpu_factory(device: Device) -> GpuFactory {
    Box::new(move |job| Ok(Box::new(Gpu::start(&device, job)?)))
}

/// The GPU for a projector, whose model has already shown that the adapter is worth using.
pub fn open_untuned() -> Result<GpuFactory> {
    open_device(true).map(gpu_factory)
}

/// Opens the adapter with every optional feature that it supports.
fn open_device(allows_software: bool) -> Result<Device> {
    wait(Device::open(Features::ALL, allows_software))
}

/// The adapter's name, and a back end for each form of kernel that the parity check covers.
pub fn parity_candidates() -> Result<(String, Vec<Candidate>)> {
    let device = open_device(true)?;
    let candidates = device.variants().into_iter().map(|variant| {
        let name = format!("gpu: {}", variant.variant_name());
        Candidate::new(name, variant.quantises_activations(), gpu_factory(variant))
    });
    Ok((device.name().to_owned(), candidates.collect()))
}
