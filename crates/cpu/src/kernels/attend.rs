//! Attention over one span of the cache, and the merging of spans.
//!
//! Spans have fixed bounds, each is computed alone, and they are merged in order. So the result is the
//! same whether one thread does them all or they are shared out.

use std::{array, marker::PhantomData, ops::Range};

use minnow_engine::{
    activation::Curve,
    cache::CacheType,
    format::{F16, F32, PART},
    pages::PAGE_TOKENS,
};

use super::{
    PANEL,
    float::{Panels, Product},
    rowwise::{Activate, Exp2, load, reduce, store},
    widen::Widen,
};
use crate::{
    memory::CACHE_LINE,
    simd::{Kernel, Simd},
};

pub const SPAN_PAGES: usize = 8;
pub const SPAN: usize = SPAN_PAGES * PAGE_TOKENS;

/// A partial result is a head's weighted values, padded, and then this many more floats: its highest
/// score, and the sum of its weights.
pub const PARTIAL_TAIL: usize = PANEL;

/// Computes a partial result for each query, over the pages of one span.
///
/// `keys` and `values` point to one head's share of those pages, as the cache lays them out.
pub struct Attend<'a> {
    /// Rows of `head_size`, already scaled so that a score is a power of two.
    pub queries: &'a [f32],
    pub head_size: usize,
    /// Which of the span's positions each query may see.
    pub visible: &'a [Range<usize>],
    /// Limits the scores.
    pub cap: Option<Curve>,
    pub keys: &'a [*const u8],
    pub values: &'a [*const u8],
    pub kind: CacheType,
    /// For a quantised cache, room for a span of the head, padded to whole blocks.
    pub widened: &'a mut [f32],
    /// Room for a row of `SPAN` for each query.
    pub scores: &'a mut [f32],
    pub partials: &'a mut [f32],
}

impl Kernel for Attend<'_> {
    type Output = ();

    #[inline(always)]
    unsafe fn run<S: Simd>(self, simd: S) {
        const { assert!(PAGE_TOKENS == PANEL, "a page of keys is one panel") };
        let Self { queries, head_size, visible, cap, keys, values, kind, widened, scores, partials } = self;
        let (rows, pages, padded) = (visible.len(), keys.len(), head_size.next_multiple_of(PANEL));
        let (scores, partials) =
            (&mut scores[..rows * SPAN], &mut partials[..rows * (padded + PARTIAL_TAIL)]);

        // SAFETY: the caller vouches for the pages.
        unsafe { fetch(keys, values, PAGE_TOKENS * kind.head_bytes(padded)) };

        let mut pages_of = Half { kind, head_size, widened, are_keys: true };
        let queries = (queries[..rows * head_size].as_ptr(), head_size);
        // SAFETY: the caller vouches for the pages, and the slicing for the rows.
        unsafe { pages_of.multiply(simd, keys, queries, rows, (scores.as_mut_ptr(), SPAN)) };

        let exp2 = Exp2::new(simd);
        let tails = partials.chunks_exact_mut(padded + PARTIAL_TAIL).map(|partial| &mut partial[padded..]);
        for ((scores, visible), tail) in scores.chunks_exact_mut(SPAN).zip(visible).zip(tails) {
            let scores = &mut scores[..pages * PAGE_TOKENS];
            if let Some(curve) = cap {
                // SAFETY: this kernel works on slices.
                unsafe { simd.enter(Activate { values: scores, curve, times: None }) };
            }
            scores[..visible.start].fill(f32::MIN);
            scores[visible.end..].fill(f32::MIN);
            let mut highest = simd.splat_f32(f32::MIN);
            for scores in scores.chunks_exact(S::LANES) {
                highest = simd.max(highest, load(simd, scores));
            }
            let highest = reduce(simd, highest, |a, b| if a < b { b } else { a });
            let (minus_highest, mut total) = (simd.splat_f32(-highest), simd.splat(0));
            for scores in scores.chunks_exact_mut(S::LANES) {
                let weights = exp2.of(simd.add(load(simd, scores), minus_highest));
                total = simd.add(total, weights);
                store(simd, scores, weights);
            }
            tail[..2].copy_from_slice(&[highest, reduce(simd, total, |a, b| a + b)]);
        }

        pages_of.are_keys = false;
        let out = (partials.as_mut_ptr(), padded + PARTIAL_TAIL);
        // SAFETY: as above. Slots that a query may not see hold finite values, and have a weight of zero.
        unsafe { pages_of.multiply(simd, values, (scores.as_ptr(), SPAN), rows, out) };
    }
}

/// The keys of a span, or its values.
struct Half<'a> {
    kind: CacheType,
    head_size: usize,
    widened: &'a mut [f32],
    are_keys: bool,
}

impl Half<'_> {
    /// # Safety
    /// As for [`Product`], whose input and output come with their strides.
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
            let (panel_bytes, count) = (PAGE_TOKENS * PANEL * float_bytes, head_size.div_ceil(PANEL));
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
        if kind == CacheType::F16 {
            let (panels, format) = (panels(pages, 2), PhantomData::<F16>);
            // SAFETY: the caller's promise.
            return unsafe {
                simd.enter(Product { panels, input, input_stride, rows, out, out_stride, format })
            };
        }
        let (blocks, page_floats) =
            (head_size.div_ceil(PART), head_size.next_multiple_of(PART) * PAGE_TOKENS);
        let widened = self.widened[..pages.len() * page_floats].as_mut_ptr();
        let starts: [_; SPAN_PAGES] =
            array::from_fn(|page| widened.wrapping_add(page * page_floats).cast_const().cast());
        let (panels, format) = (panels(&starts, 4), PhantomData::<F32>);
        // SAFETY: the caller's promise, and the slicing above for the widened pages.
        unsafe {
            simd.enter(Widen { kind, pages, blocks, are_keys, out: widened });
            simd.enter(Product { panels, input, input_stride, rows, out, out_stride, format });
        }
    }
}

/// Reads a byte of each cache line, so that the misses overlap. The products do too much work on a line
/// for the processor to look that far ahead, and wasm has no prefetch instruction.
///
/// # Safety
/// Each page has `bytes` readable bytes.
#[inline(always)]
unsafe fn fetch(keys: &[*const u8], values: &[*const u8], bytes: usize) {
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

/// Adds the next span's partial result to that of the spans before it. Always safe to run.
pub struct Merge<'a> {
    pub earlier: &'a mut [f32],
    pub next: &'a [f32],
}

impl Kernel for Merge<'_> {
    type Output = ();

    #[inline(always)]
    unsafe fn run<S: Simd>(self, simd: S) {
        let padded = self.next.len() - PARTIAL_TAIL;
        let ((values, tail), (next_values, next_tail)) =
            (self.earlier.split_at_mut(padded), self.next.split_at(padded));
        // The side with the lower highest score shrinks.
        let (one, shrink) =
            (simd.splat_f32(1.0), Exp2::new(simd).of(simd.splat_f32(-(tail[0] - next_tail[0]).abs())));
        let (highest, weight, next_weight) =
            if tail[0] < next_tail[0] { (next_tail[0], shrink, one) } else { (tail[0], one, shrink) };
        for (values, next) in values.chunks_exact_mut(S::LANES).zip(next_values.chunks_exact(S::LANES)) {
            store(
                simd,
                values,
                simd.mul_add(load(simd, next), next_weight, simd.mul(load(simd, values), weight)),
            );
        }
        let total = simd.mul_add(
            simd.splat_f32(next_tail[1]),
            next_weight,
            simd.mul(simd.splat_f32(tail[1]), weight),
        );
        tail[..2].copy_from_slice(&[highest, f32::from_bits(simd.lanes(total)[0])]);
    }
}

/// Turns the partial result of all spans into the head's output.
pub fn finish(partial: &[f32], out: &mut [f32]) {
    let scale = partial[partial.len() - PARTIAL_TAIL + 1].recip();
    out.iter_mut().zip(partial).for_each(|(out, value)| *out = value * scale);
}
