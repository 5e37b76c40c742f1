//! Offers this machine's CPU and GPU to the runtime's loader, which decides where each layer runs.

use std::{num::NonZero, thread};

pub use minnow_cpu::Pool;
use minnow_cpu::{Cpu, Isa};
use minnow_engine::Result;
use minnow_runtime::{CpuFactory, Devices, LoadOptions};

#[cfg(feature = "gpu")]
pub use crate::gpu::{gpu_factory, wait};
pub use crate::gpu::{tune, write_shaders};
use crate::{gpu, open::ModelFiles, system::now_ms};

/// Decode is limited by memory bandwidth, which this many cores saturate on most machines.
pub const MAX_DEFAULT_THREADS: usize = 8;

/// The `threads` option, or else one thread for each core, up to [`MAX_DEFAULT_THREADS`].
pub fn thread_count(options: &LoadOptions) -> usize {
    options
        .threads
        .unwrap_or_else(|| thread::available_parallelism().map_or(1, NonZero::get).min(MAX_DEFAULT_THREADS))
}

/// A pool for inference, which uses as many of [`thread_count`] threads as pay.
pub fn spawn_threads(options: &LoadOptions) -> Pool {
    Pool::spawn_with(thread_count(options), Some(now_ms))
}

pub fn cpu_factory(pool: Pool) -> CpuFactory {
    Box::new(move |plan| Ok(Box::new(Cpu::new(plan, Isa::best(), pool.clone())?)))
}

/// The back ends that a load may use. The GPU is opened, and tuned for the model, only if the options ask for it.
pub fn devices(files: &ModelFiles, options: &LoadOptions, pool: Pool) -> Result<Devices> {
    let mut devices = Devices::cpu_only(cpu_factory(pool.clone()));
    if options.wants_gpu() {
        devices.gpu = gpu::open(&files.header()?, options, &pool);
    }
    Ok(devices)
}
