//! The GPU back end: runs a plan through wgpu, in a browser (WebGPU) and natively (Vulkan, Metal, DX12).
//!
//! At load, `memory` allocates the weights, the activations and the KV cache. `fusion` groups the plan's
//! operations into stages, and `kernels` turns each stage into dispatches, with their pipelines and bind
//! groups.
//!
//! A step then creates none of those. `inputs` writes a few small buffers that describe the batch, `backend`
//! submits one compute pass, and `readback` waits for the logits or the sampled tokens. The WGSL is in
//! `shaders/`.

mod backend;
mod device;
mod fusion;
mod inputs;
mod kernels;
mod layout;
mod memory;
#[cfg(not(target_arch = "wasm32"))]
mod profile;
mod readback;
mod self_test;

pub use backend::Gpu;
pub use device::{Device, Features};
#[cfg(not(target_arch = "wasm32"))]
pub use profile::KernelTime;
