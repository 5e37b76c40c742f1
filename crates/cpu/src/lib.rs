//! The CPU back end: runs a plan with SIMD and threads, natively and as WebAssembly.
//!
//! - `backend` walks the plan, and hands each operation to `matmul`, `attention`, `moe`, `lora`, `recurrent`
//!   or `rows`. Those modules split the work over the thread pool in `pool`.
//! - `kernels` has the inner loops. Each is written once, against the trait in `simd`.
//! - `weights`, `matrix` and `kv_cache` own the data, in the layouts that the kernels read.
//!
//! A "row" of a batch is one token, and an activation buffer is `[rows, width]` of f32.
//!
//! The back end is batch invariant: each output is summed in one fixed order, whatever the batch and the
//! thread count, so a reply never depends on what else is running.

#![expect(unsafe_code, reason = "the kernels work through vector intrinsics and raw pointers")]
#![expect(clippy::needless_range_loop, reason = "kernels index register arrays by loops that must unroll")]

mod attention;
mod backend;
mod interleaving;
mod kernels;
mod kv_cache;
mod lora;
mod matmul;
mod matrix;
mod memory;
mod moe;
mod pool;
mod recurrent;
mod rows;
mod simd;
mod weights;

pub use backend::Cpu;
pub use interleaving::{DecodeStep, Interleaving};
pub use pool::{Helper, MAX_THREADS, Pool, ThreadCount, Timing};
pub use simd::Isa;
