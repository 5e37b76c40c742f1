//! Runs a plan through wgpu, in a browser and natively.
//!
//! Every buffer, pipeline and bind group is made at load. A step writes a few small tables, and submits one pass.

mod backend;
mod check;
mod device;
mod fuse;
mod kernels;
mod layout;
mod memory;
#[cfg(not(target_arch = "wasm32"))]
mod profile;
mod receipt;
mod tables;

pub use backend::Gpu;
pub use device::{Device, Features};
#[cfg(not(target_arch = "wasm32"))]
pub use profile::KernelTime;
