//! Multiplies 1-bit and 2-bit weights by table lookup, as T-MAC does, in wasm.
//!
//! Four bits of weights choose one of the 16 sums of a quad of activations. So a table is built for each quad,
//! once for all the rows of a matrix, and a swizzle then looks it up for a whole panel. That needs each byte of
//! a vector to belong to a different row, so these sub-blocks are stored as bit planes, lowest bit first:
//!
//! ```text
//! plane = [4][PANEL] bytes, where bit i of byte [j][row] belongs to code 8j + i of that row
//! ```

#[cfg(target_arch = "wasm32")]
mod wasm;

use minnow_engine::format::{QuantShape, SUB_BLOCK};
#[cfg(target_arch = "wasm32")]
pub use wasm::{BuildTables, matvec, unpack};

use super::PANEL;

const PLANE_BYTES: usize = 4 * PANEL;

/// The size of the tables for one sub-block of activations.
pub const TABLES_BYTES: usize = 272;

/// A second plane doubles the lookups, and an int8 dot product is then as fast. simd128 lacks one.
pub const fn is_used_for(shape: QuantShape) -> bool {
    let most_bits = if cfg!(feature = "relaxed") { 1 } else { 2 };
    cfg!(target_arch = "wasm32") && shape.bits <= most_bits && shape.group_size == SUB_BLOCK
}

/// Writes one row's codes into a sub-block's planes.
#[inline(always)]
pub fn pack(quads: [u32; 8], planes: &mut [u8], row: usize) {
    for (index, bytes) in planes.as_chunks_mut::<PANEL>().0.iter_mut().enumerate() {
        let pair = u64::from(quads[index % 4 * 2]) | u64::from(quads[index % 4 * 2 + 1]) << 32;
        // The product gathers the lowest bit of each byte in its top byte.
        let bits = (pair >> (index / 4)) & 0x0101_0101_0101_0101;
        bytes[row] = (bits.wrapping_mul(0x0102_0408_1020_4080) >> 56) as u8;
    }
}

/// Undoes [`pack`].
pub fn unpack_row(planes: &[u8], row: usize) -> [u32; 8] {
    let mut quads = [0; 8];
    for (plane, bytes) in planes.chunks_exact(PLANE_BYTES).enumerate() {
        for (index, quad) in quads.iter_mut().enumerate() {
            let nibble = (bytes[index / 2 * PANEL + row] >> (index % 2 * 4)) & 0xf;
            // The product copies the four bits 7 places apart.
            *quad |= ((u32::from(nibble) * 0x0020_4081) & 0x0101_0101) << plane;
        }
    }
    quads
}
