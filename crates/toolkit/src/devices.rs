//! The processor and the GPU of this machine.

use std::{num::NonZero, pin::pin, task::Context, thread};

use minnow_cpu::{Cpu, Isa, Pool};
use minnow_engine::{Result, backend::block_on};
use minnow_gpu::{Device, Features, Gpu};
use minnow_runtime::{BackendChoice, Devices, LoadOptions, MakeGpu};

/// Decoding is bound by memory, which this many cores saturate on most machines.
const MAX_DEFAULT_THREADS: usize = 8;

pub fn thread_count(options: &LoadOptions) -> usize {
    options
        .threads
        .unwrap_or_else(|| thread::available_parallelism().map_or(1, NonZero::get).min(MAX_DEFAULT_THREADS))
}

/// For the GPU crate's futures, which natively block when polled.
pub fn wait<T>(future: impl Future<Output = T>) -> T {
    let mut future = pin!(future);
    block_on(|waker| future.as_mut().poll(&mut Context::from_waker(waker)))
}

pub fn on_gpu(device: Device) -> MakeGpu {
    Box::new(move |job| Ok(Box::new(Gpu::start(&device, job)?)))
}

/// Opens the GPU only if the options want it.
pub fn devices(options: &LoadOptions, pool: Pool) -> Devices {
    let mut devices =
        Devices::cpu_only(Box::new(move |plan| Ok(Box::new(Cpu::new(plan, Isa::best(), pool.clone())?))));
    if options.wants_gpu() {
        devices.gpu = open_gpu(options.backend == BackendChoice::Gpu).map(on_gpu);
    }
    devices
}

/// With every feature that it has.
pub fn open_gpu(allows_software: bool) -> Result<Device> {
    wait(Device::open(Features::ALL, allows_software))
}
