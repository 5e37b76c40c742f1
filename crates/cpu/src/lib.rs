//! Runs a plan with SIMD and threads.
//!
//! Each output is summed in one fixed order, whatever the batch and the thread count, so a reply
//! never depends on what else is running.

#![expect(unsafe_code, reason = "the kernels work through vector intrinsics and raw pointers")]
#![expect(clippy::needless_range_loop, reason = "kernels index register arrays by loops that must unroll")]

mod adapt;
mod attention;
mod backend;
mod cache;
mod experts;
mod kernels;
mod matmul;
mod matrix;
mod memory;
mod pool;
mod rows;
mod simd;
mod states;
mod weights;

pub use backend::Cpu;
pub use pool::{Helper, MAX_THREADS, Pool};
pub use simd::Isa;
