//! The audio front end as a wasm module of its own, which is fetched with the first audio. The build with the
//! feature `decode` only decodes a file.
//!
//! A model's worker has an instance for log-mel spectrograms, which keep no state. Any other instance serves one
//! recording or live stream. Samples cross in `minnow-wasm-buffer`, as little-endian f32.

#![cfg(target_arch = "wasm32")]
#![expect(unsafe_code, reason = "exports need fixed names")]

#[cfg(feature = "decode")]
mod file;
#[cfg(not(feature = "decode"))]
mod samples;

use minnow_wasm_heap::Heap;

#[global_allocator]
static ALLOCATOR: Heap = Heap;

fn to_bytes(samples: &[f32]) -> Vec<u8> {
    samples.iter().flat_map(|sample| sample.to_le_bytes()).collect()
}
