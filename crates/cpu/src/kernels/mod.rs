//! The inner loops. Each is generic over the instruction set, and over the shape where it reads weights.

/// Repeats a body for each index below a constant count, which is at most the given 2, 4 or 8.
/// Tables fold away, and sums stay in registers, only if every index is a constant. A loop does not promise that.
macro_rules! unroll {
    (2, $($rest:tt)+) => { unroll!([0 1] $($rest)+) };
    (4, $($rest:tt)+) => { unroll!([0 1 2 3] $($rest)+) };
    (8, $($rest:tt)+) => { unroll!([0 1 2 3 4 5 6 7] $($rest)+) };
    ([$($value:literal)+] $index:ident in $count:expr => $body:expr) => {{
        const { assert!($count <= [$($value),+].len(), "the count must be within the bound") };
        $(if const { $count > $value } {
            let $index: usize = $value;
            $body;
        })+
    }};
}

pub mod attend;
pub mod codes;
pub mod float;
pub mod layout;
pub mod quant;
pub mod quantize;
pub mod recur;
pub mod rowwise;
mod terms;
pub mod tiling;
pub mod widen;

/// Matrices are stored in panels of this many rows, interleaved so that a vector holds one lane from
/// each of several rows. A product then needs no sum across lanes.
pub const PANEL: usize = 16;

/// Bounds on any [`Tile`](crate::simd::Tile). Arrays of sums have this size, and the unused part compiles away.
const MAX_TILE_VECTORS: usize = 4;
const MAX_TILE_ROWS: usize = 8;

/// Room on the stack for weights that are unpacked once and used by many rows. It stays in the first cache.
const SCRATCH_BYTES: usize = 20 << 10;

#[repr(align(64))]
struct Scratch(#[expect(dead_code, reason = "used through a pointer")] [u8; SCRATCH_BYTES]);
