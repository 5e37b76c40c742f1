//! The flash attention kernels (Dao et al., 2022): attention over one chunk of the KV cache, and the online
//! softmax that merges chunks. The full matrix of scores is never stored.
//!
//! For each query, a chunk gives a partial result: its maximum score `m`, the sum of `2^(score − m)`, and the
//! values weighted by those powers. Merging rescales two partial results to a common maximum, and [`finish`]
//! divides by the sum.
//!
//! Chunks have fixed bounds, each is computed alone, and they are merged in order. So the result is the same
//! whether one thread computes them all or several threads do.

use std::{array, marker::PhantomData, ops::Range};

use minnow_engine::{
    activation::ActivationCoefficients,
    format::{F16, F32, SUB_BLOCK},
    kv_cache::PAGE_TOKENS,
    kv_type::KvCacheType,
};

use super::{
    PANEL,
    dequantize_kv::DequantizeKv,
    float_matmul::{FloatMatMul, Panels},
    rowwise::{Activate, Exp2, load, reduce, store},
};
use crate::{
    memory::CACHE_LINE,
    simd::{Kernel, Simd},
};

pub const KV_CHUNK_PAGES: usize = 8;
/// The positions in a chunk of the KV cache.
pub const KV_CHUNK: usize = KV_CHUNK_PAGES * PAGE_TOKENS;

/// A partial result is a head's weighted values, padded to whole panels, and then this many floats. The first
/// two of those are the softmax statistics: the maximum score, and the sum of the weights.
pub const SOFTMAX_STATS: usize = PANEL;

/// Computes a partial result for each query, over the pages of one chunk.
///
/// `keys` and `values` point to one KV head's keys and values in each page, as the KV cache lays them out.
pub struct AttendChunk<'a> {
    /// `[queries, head_size]`, already multiplied by the attention scale and by log2(e), so that softmax uses
    /// base 2.
    pub queries: &'a [f32],
    pub head_size: usize,
    /// For each query, the positions of the chunk that its causal mask or sliding window allows.
    pub visible: &'a [Range<usize>],
    /// Soft-capping of the scores, as in Gemma 2.
    pub softcap: Option<ActivationCoefficients>,
    pub keys: &'a [*const u8],
    pub values: &'a [*const u8],
    pub kind: KvCacheType,
    /// Scratch for a quantised KV cache: `[KV_CHUNK, head_size]`, padded to whole blocks.
    pub dequantised: &'a mut [f32],
    /// Scratch: `[queries, KV_CHUNK]`.
    pub scores: &'a mut [f32],
    /// Output: `[queries, padded head_size + SOFTMAX_STATS]`.
    pub partials: &'a mut [f32],
}

impl Kernel for AttendChunk<'_> {
    type Output = ();

    #[inline(always)]
    unsafe fn run<S: Simd>(self, simd: S) {
        const { assert!(PAGE_TOKENS == PANEL, "a page of keys is one panel") };
        let Self { queries, head_size, visible, softcap, keys, values, kind, dequantised, scores, partials } =
            self;
        let rows = visible.len();
        let pages = keys.len();
        let padded = head_size.next_multiple_of(PANEL);
        let scores = &mut scores[..rows * KV_CHUNK];
        let partials = &mut partials[..rows * (padded + SOFTMAX_STATS)];

        // SAFETY: the caller vouches for the pages.
        unsafe { prefetch_pages(keys, values, PAGE_TOKENS * kind.head_bytes(padded)) };

        let mut operand = KvOperand { kind, head_size, dequantised, are_keys: true };
        let queries = (queries[..rows * head_size].as_ptr(), head_size);
        // SAFETY: the caller vouches for the pages, and the slicing for the rows.
        unsafe { operand.multiply(simd, keys, queries, rows, (scores.as_mut_ptr(), KV_CHUNK)) };

        let exp2 = Exp2::new(simd);
        let all_stats =
            partials.chunks_exact_mut(padded + SOFTMAX_STATS).map(|partial| &mut partial[padded..]);
        for ((scores, visible), stats) in scores.chunks_exact_mut(KV_CHUNK).zip(visible).zip(all_stats) {
            let scores = &mut scores[..pages * PAGE_TOKENS];
            if let Some(coefficients) = softcap {
                // SAFETY: this kernel works on slices.
                unsafe { simd.enter(Activate { values: scores, coefficients, multiplier: None }) };
            }
            scores[..visible.start].fill(f32::MIN);
            scores[visible.end..].fill(f32::MIN);
            let mut max_score = simd.splat_f32(f32::MIN);
            for scores in scores.chunks_exact(S::LANES) {
                max_score = simd.max(max_score, load(simd, scores));
            }
            let max_score = reduce(simd, max_score, |a, b| if a < b { b } else { a });
            let minus_max = simd.splat_f32(-max_score);
            let mut total = simd.splat(0);
            for scores in scores.chunks_exact_mut(S::LANES) {
                let weights = exp2.of(simd.add(load(simd, scores), minus_max));
                total = simd.add(total, weights);
                store(simd, scores, weights);
            }
            stats[..2].copy_from_slice(&[max_score, reduce(simd, total, |a, b| a + b)]);
        }

        operand.are_keys = false;
        let out = (partials.as_mut_ptr(), padded + SOFTMAX_STATS);
        // SAFETY: as above. Masked slots hold finite values, and have a weight of zero.
        unsafe { operand.multiply(simd, values, (scores.as_ptr(), KV_CHUNK), rows, out) };
    }
}

/// The keys of a chunk, for Q·Kᵀ, or its values, for P·V.
struct KvOperand<'a> {
    kind: KvCacheType,
    head_size: usize,
    dequantised: &'a mut [f32],
    are_keys: bool,
}

impl KvOperand<'_> {
    /// # Safety
    /// As for [`FloatMatMul`], whose input and output come with their strides.
    #[inline(always)]
    unsafe fn multiply<S: Simd>(
        &mut self,
        simd: S,
        pages: &[*const u8],
        (input, input_stride): (*const f32, usize),
        rows: usize,
        (out, out_stride): (*mut f32, usize),
    ) {
        let Self { kind, head_size, are_keys, .. } = *self;
        let panels = |starts, float_bytes: usize| {
            let keys = Panels {
                starts,
                panel_step: 1,
                piece_step: 0,
                panel_bytes: 0,
                count: pages.len(),
                pieces: 1,
                depth: head_size,
            };
            let panel_bytes = PAGE_TOKENS * PANEL * float_bytes;
            let count = head_size.div_ceil(PANEL);
            let values = Panels {
                starts,
                panel_step: 0,
                piece_step: 1,
                panel_bytes,
                count,
                pieces: pages.len(),
                depth: PAGE_TOKENS,
            };
            if are_keys { keys } else { values }
        };
        if kind == KvCacheType::F16 {
            let panels = panels(pages, 2);
            let format = PhantomData::<F16>;
            // SAFETY: the caller's promise.
            return unsafe {
                simd.enter(FloatMatMul { panels, input, input_stride, rows, out, out_stride, format })
            };
        }
        let blocks = head_size.div_ceil(SUB_BLOCK);
        let page_floats = head_size.next_multiple_of(SUB_BLOCK) * PAGE_TOKENS;
        let dequantised = self.dequantised[..pages.len() * page_floats].as_mut_ptr();
        let starts: [_; KV_CHUNK_PAGES] =
            array::from_fn(|page| dequantised.wrapping_add(page * page_floats).cast_const().cast());
        let panels = panels(&starts, 4);
        let format = PhantomData::<F32>;
        // SAFETY: the caller's promise, and the slicing above for the dequantised pages.
        unsafe {
            simd.enter(DequantizeKv { kind, pages, blocks, are_keys, out: dequantised });
            simd.enter(FloatMatMul { panels, input, input_stride, rows, out, out_stride, format });
        }
    }
}

/// Reads a byte of each cache line, so that the misses overlap. The matmuls do too much work on each line for
/// the processor to look that far ahead, and wasm has no prefetch instruction.
///
/// # Safety
/// Each page has `bytes` readable bytes.
#[inline(always)]
unsafe fn prefetch_pages(keys: &[*const u8], values: &[*const u8], bytes: usize) {
    let mut seen = 0;
    for (keys, values) in keys.iter().zip(values) {
        for at in (0..bytes - bytes % (4 * CACHE_LINE)).step_by(4 * CACHE_LINE) {
            unroll!(4, line in 4 => {
                let at = at + line * CACHE_LINE;
                // SAFETY: the caller's promise, and only whole groups of lines are read.
                seen ^= unsafe { *keys.add(at) ^ *values.add(at) };
            });
        }
    }
    std::hint::black_box(seen);
}

/// Online softmax: merges the next chunk's partial result into that of the chunks before it. Always safe to
/// run.
pub struct MergeChunks<'a> {
    pub earlier: &'a mut [f32],
    pub next: &'a [f32],
}

impl Kernel for MergeChunks<'_> {
    type Output = ();

    #[inline(always)]
    unsafe fn run<S: Simd>(self, simd: S) {
        let padded = self.next.len() - SOFTMAX_STATS;
        let (values, stats) = self.earlier.split_at_mut(padded);
        let (next_values, next_stats) = self.next.split_at(padded);
        // Rescale the side that has the lower maximum.
        let one = simd.splat_f32(1.0);
        let rescale = Exp2::new(simd).of(simd.splat_f32(-(stats[0] - next_stats[0]).abs()));
        let (max_score, weight, next_weight) =
            if stats[0] < next_stats[0] { (next_stats[0], rescale, one) } else { (stats[0], one, rescale) };
        for (values, next) in values.chunks_exact_mut(S::LANES).zip(next_values.chunks_exact(S::LANES)) {
            store(
                simd,
                values,
                simd.mul_add(load(simd, next), next_weight, simd.mul(load(simd, values), weight)),
            );
        }
        let total = simd.mul_add(
            simd.splat_f32(next_stats[1]),
            next_weight,
            simd.mul(simd.splat_f32(stats[1]), weight),
        );
        stats[..2].copy_from_slice(&[max_score, f32::from_bits(simd.lanes(total)[0])]);
    }
}

/// Divides the merged result of all chunks by the softmax denominator, which gives the head's output.
pub fn finish(partial: &[f32], out: &mut [f32]) {
    let scale = partial[partial.len() - SOFTMAX_STATS + 1].recip();
    out.iter_mut().zip(partial).for_each(|(out, value)| *out = value * scale);
}
