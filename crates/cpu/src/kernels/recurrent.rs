//! One token's step of a depthwise causal convolution, and of the gated delta rule (Yang et al., 2024, "Gated
//! Delta Networks"). Both work on slices, so they are always safe to run.

use minnow_engine::{activation::sigmoid, spec::DeltaRule};

use super::{
    PANEL,
    rowwise::{dot, load, store},
};
use crate::simd::{Kernel, Simd};

/// Replaces `values`, `[channels]`, with their convolution, and shifts the old values into `history`.
pub struct CausalConvStep<'a> {
    pub values: &'a mut [f32],
    /// The earlier inputs, `[kernel_size − 1, channels]`, oldest first.
    pub history: &'a mut [f32],
    /// `[kernel_size, tap_stride]`, of which each tap's first `channels` are used.
    pub weights: &'a [f32],
    pub tap_stride: usize,
}

impl Kernel for CausalConvStep<'_> {
    type Output = ();

    #[inline(always)]
    unsafe fn run<S: Simd>(self, _: S) {
        let width = self.values.len();
        let mut taps = self.weights.chunks(self.tap_stride);
        let (oldest, later) = self.history.split_at_mut(width);
        // Accumulate in place of the oldest row, and then swap that with the newest.
        oldest.iter_mut().zip(taps.next().unwrap_or_default()).for_each(|(x, tap)| *x *= tap);
        for (row, taps) in later.chunks(width).chain([&*self.values]).zip(taps) {
            oldest.iter_mut().zip(row).zip(taps).for_each(|((sum, x), tap)| *sum += x * tap);
        }
        oldest.swap_with_slice(self.values);
        self.history.rotate_left(width);
    }
}

/// One Gated DeltaNet step for one value head, with the state `S`: `[key_dim, value_dim]`.
///
/// ```text
/// S = decay_factor × S
/// S += k ⊗ sigmoid(beta) × (v − Sᵀk)
/// out = Sᵀq / √key_dim
/// ```
///
/// `q` and `k` are L2-normalised first.
pub struct DeltaNetStep<'a> {
    /// `[value_dim / PANEL][key_dim][PANEL]`.
    pub state: &'a mut [f32],
    /// The query, the key and the value.
    pub inputs: [&'a [f32]; 3],
    pub decay_factor: f32,
    /// Before its sigmoid.
    pub beta: f32,
    pub out: &'a mut [f32],
}

impl Kernel for DeltaNetStep<'_> {
    type Output = ();

    #[inline(always)]
    unsafe fn run<S: Simd>(self, simd: S) {
        const { assert!(DeltaRule::HEAD_SIZE_MULTIPLE == PANEL, "a head is whole panels") };
        let [query, key, value] = self.inputs;
        // The L2 normalisation of the key and the query is folded into these factors, outside the loops.
        let key_scale = (dot(simd, key, key) + DeltaRule::EPSILON).sqrt().recip();
        let query_scale = ((dot(simd, query, query) + DeltaRule::EPSILON) * key.len() as f32).sqrt().recip();
        let decay_factor = simd.splat_f32(self.decay_factor);
        let recalled_scale = simd.splat_f32(-self.decay_factor * key_scale);
        let delta_scale = simd.splat_f32(sigmoid(self.beta) * key_scale);

        let panels = self.state.chunks_exact_mut(PANEL * key.len());
        for ((panel, value), out) in
            panels.zip(value.as_chunks::<PANEL>().0).zip(self.out.as_chunks_mut::<PANEL>().0)
        {
            let steps = panel.as_chunks_mut::<PANEL>().0;
            let zeros = [simd.splat(0); 4];
            let mut deltas = zeros;
            let mut sums = zeros;
            for (step, &key) in steps.iter().zip(key) {
                unroll!(4, vector in PANEL / S::LANES => {
                    deltas[vector] = simd.mul_add(load(simd, &step[vector * S::LANES..]), simd.splat_f32(key), deltas[vector]);
                });
            }
            unroll!(4, vector in PANEL / S::LANES => {
                let error = simd.mul_add(deltas[vector], recalled_scale, load(simd, &value[vector * S::LANES..]));
                deltas[vector] = simd.mul(error, delta_scale);
            });
            for ((step, &key), &query) in steps.iter_mut().zip(key).zip(query) {
                unroll!(4, vector in PANEL / S::LANES => {
                    let cell = &mut step[vector * S::LANES..];
                    let updated = simd.mul_add(deltas[vector], simd.splat_f32(key), simd.mul(load(simd, cell), decay_factor));
                    store(simd, cell, updated);
                    sums[vector] = simd.mul_add(updated, simd.splat_f32(query), sums[vector]);
                });
            }
            unroll!(4, vector in PANEL / S::LANES => {
                store(simd, &mut out[vector * S::LANES..], simd.mul(sums[vector], simd.splat_f32(query_scale)));
            });
        }
    }
}
