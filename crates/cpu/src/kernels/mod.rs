//! The inner loops. Each kernel is generic over the instruction set and, if it reads quantised weights, over
//! their `QuantShape`.
//!
//! Terms that the quantised kernels share:
//!
//! - A code is a quantised weight, before its scale is applied (ggml's "quants").
//! - A sub-block is 32 consecutive codes of one row. A block is one sub-block, or up to eight, as in K-quants.
//! - A quad is four codes or four int8 activations in one 32-bit lane: the operand of one int8 dot product.
//! - A panel is [`PANEL`] interleaved rows of a weight matrix, which give `PANEL` columns of the output.
//! - A tile is the block of outputs that a micro-kernel accumulates in registers.

/// Repeats a body for each index below a constant count, which is at most the given 2, 4 or 8. Table lookups
/// fold away, and accumulators stay in registers, only if every index is a constant, which a loop does not
/// guarantee.
macro_rules! unroll {
    (2, $($rest:tt)+) => { unroll!([0 1] $($rest)+) };
    (4, $($rest:tt)+) => { unroll!([0 1 2 3] $($rest)+) };
    (8, $($rest:tt)+) => { unroll!([0 1 2 3 4 5 6 7] $($rest)+) };
    ([$($value:literal)+] $index:ident in $count:expr => $body:expr) => {{
        const { assert!($count <= [$($value),+].len(), "the count must be within the bound") };
        $(if const { $count > $value } {
            // Not a literal, or rustc would refuse an index that the count rules out.
            let $index: usize = std::convert::identity($value);
            $body;
        })+
    }};
}

pub mod bit_packing;
pub mod dequantize_kv;
pub mod flash_attention;
pub mod float_matmul;
pub mod layout;
pub mod lookup;
pub mod quant_matmul;
pub mod quantize;
pub mod recurrent;
pub mod rowwise;
mod terms;
pub mod tiling;

/// Matrices are stored in panels of this many rows, interleaved so that each lane of a vector belongs to a
/// different row. A matmul then needs no horizontal sum.
pub const PANEL: usize = 16;

/// Bounds on any [`Tile`](crate::simd::Tile). Arrays of sums have this size, and the unused part compiles away.
const MAX_TILE_VECTORS: usize = 4;
const MAX_TILE_ROWS: usize = 8;

/// Stack space for weights that are unpacked once and used by many rows. It fits the L1 cache.
const SCRATCH_BYTES: usize = 20 << 10;

#[repr(align(64))]
struct Scratch(#[expect(dead_code, reason = "used through a pointer")] [u8; SCRATCH_BYTES]);
