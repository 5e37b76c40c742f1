//! The GPU back end: runs a plan through wgpu, in a browser (WebGPU) and natively (Vulkan, Metal, DX12).
//!
//! At load, `fusion` groups the plan's operations into stages, `memory` lays out the weights, the activations
//! and the KV cache, and `kernels` turns each stage into dispatches. Matmuls and attention have several
//! `candidates`, among which the `tuner` chooses by timing them. `compile` and `runner` then give the program
//! its pipelines, buffers and bind groups.
//!
//! A step creates none of those, unless the KV cache must grow. `inputs` encodes a few small buffers that
//! describe the batch, `backend` submits a compute pass, and `readback` waits for the logits or the sampled
//! tokens. The WGSL is in `shaders/`.

mod backend;
mod buffers;
mod candidates;
mod cases;
mod compile;
mod device;
mod fusion;
mod inputs;
mod kernels;
mod layout;
mod listing;
mod memory;
mod profile;
mod readback;
mod runner;
mod self_test;
mod timer;
mod tuner;

pub use backend::Gpu;
pub use device::{Device, Features};
pub use listing::shader_sources;
pub use profile::KernelTime;
pub use timer::Elapsed;
pub use tuner::{Tuner, search};
