//! Dequantises one chunk of a Q8_0 or Q4_0 KV cache into the L1 cache, so that attention can use the float
//! matmul.

use minnow_engine::{format::SUB_BLOCK, kv_type::KvCacheType};

use super::PANEL;
use crate::simd::{Kernel, Simd};

/// Converts each page of one head to the panel layout of an f16 KV cache, but in f32.
///
/// A page has a block for each 32 dimensions: an f16 scale for each position, and then lines of 16 codes.
///
/// ```text
/// keys:   [32 dimensions][16 positions]
/// values: [2 halves][16 positions][16 dimensions]
/// ```
///
/// In Q4_0, a byte's high nibble is the code from 16 lines later. Every page must be readable, and `out` must
/// have room for them all.
pub struct DequantizeKv<'a> {
    pub kind: KvCacheType,
    pub pages: &'a [*const u8],
    pub blocks: usize,
    pub are_keys: bool,
    pub out: *mut f32,
}

impl Kernel for DequantizeKv<'_> {
    type Output = ();

    #[inline(always)]
    unsafe fn run<S: Simd>(self, simd: S) {
        let Self { kind, pages, blocks, are_keys, mut out } = self;
        let block_bytes = PANEL * kind.head_bytes(SUB_BLOCK);
        // Nibbles are moved to the top of a lane, which keeps their signs.
        let unit = simd.splat_f32(if kind == KvCacheType::Q4_0 { 1.0 / (1 << 28) as f32 } else { 1.0 });
        let top = simd.splat(0xf000_0000);
        for block in
            pages.iter().flat_map(|page| (0..blocks).map(|block| page.wrapping_add(block * block_bytes)))
        {
            let mut scales = [0f32; PANEL];
            // SAFETY: every offset is inside the block, or inside its share of `out`.
            unsafe {
                for lane in (0..PANEL).step_by(S::LANES) {
                    simd.store(
                        scales.as_mut_ptr().add(lane),
                        simd.mul(simd.load_f16(block.add(2 * lane)), unit),
                    );
                }
                let codes = block.add(2 * PANEL);
                for (line, &line_scale) in scales.iter().enumerate() {
                    for vector in 0..PANEL / S::LANES {
                        let lane = vector * S::LANES;
                        let half = PANEL * PANEL;
                        let at = line * PANEL + lane;
                        let scale = if are_keys {
                            simd.load(scales.as_ptr().add(lane))
                        } else {
                            simd.splat_f32(line_scale)
                        };
                        let bytes = simd.load_i8(codes.add(at));
                        let (first, second) = match kind {
                            KvCacheType::Q4_0 => (simd.shl(bytes, 28), simd.and(simd.shl(bytes, 24), top)),
                            _ => (bytes, simd.load_i8(codes.add(half + at))),
                        };
                        simd.store(out.add(at), simd.mul(simd.to_f32(first), scale));
                        simd.store(out.add(half + at), simd.mul(simd.to_f32(second), scale));
                    }
                }
                out = out.add(SUB_BLOCK * PANEL);
            }
        }
    }
}
