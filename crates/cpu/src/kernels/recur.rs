//! One token's step of a convolution, and of the gated delta rule. They work on slices, so are always safe to run.

use minnow_engine::{activation::sigmoid, spec::DeltaRule};

use super::{
    PANEL,
    rowwise::{dot, load, store},
};
use crate::simd::{Kernel, Simd};

pub struct Convolve<'a> {
    pub values: &'a mut [f32],
    /// The rows before, oldest first.
    pub history: &'a mut [f32],
    /// Each tap's weights are `tap_step` after the last's.
    pub taps: &'a [f32],
    pub tap_step: usize,
}

impl Kernel for Convolve<'_> {
    type Output = ();

    #[inline(always)]
    unsafe fn run<S: Simd>(self, _: S) {
        let (width, mut taps) = (self.values.len(), self.taps.chunks(self.tap_step));
        let (oldest, later) = self.history.split_at_mut(width);
        // The sum grows in the oldest row's place, which then changes with the newest.
        oldest.iter_mut().zip(taps.next().unwrap_or_default()).for_each(|(x, tap)| *x *= tap);
        for (row, taps) in later.chunks(width).chain([&*self.values]).zip(taps) {
            oldest.iter_mut().zip(row).zip(taps).for_each(|((sum, x), tap)| *sum += x * tap);
        }
        oldest.swap_with_slice(self.values);
        self.history.rotate_left(width);
    }
}

pub struct Recur<'a> {
    /// Panels of `PANEL` values, each with a step for every dimension of the key.
    pub state: &'a mut [f32],
    /// The query, the key and the value.
    pub inputs: [&'a [f32]; 3],
    pub kept: f32,
    /// Before its sigmoid.
    pub strength: f32,
    pub out: &'a mut [f32],
}

impl Kernel for Recur<'_> {
    type Output = ();

    #[inline(always)]
    unsafe fn run<S: Simd>(self, simd: S) {
        const { assert!(DeltaRule::GRAIN == PANEL, "a head is whole panels") };
        let [query, key, value] = self.inputs;
        // The two are made unit vectors through these factors, outside the loops.
        let key_scale = (dot(simd, key, key) + DeltaRule::EPSILON).sqrt().recip();
        let query_scale = ((dot(simd, query, query) + DeltaRule::EPSILON) * key.len() as f32).sqrt().recip();
        let (kept, recalled_scale) = (simd.splat_f32(self.kept), simd.splat_f32(-self.kept * key_scale));
        let change_scale = simd.splat_f32(sigmoid(self.strength) * key_scale);

        let panels = self.state.chunks_exact_mut(PANEL * key.len());
        for ((panel, value), out) in
            panels.zip(value.as_chunks::<PANEL>().0).zip(self.out.as_chunks_mut::<PANEL>().0)
        {
            let (steps, zeros) = (panel.as_chunks_mut::<PANEL>().0, [simd.splat(0); 4]);
            let (mut changes, mut sums) = (zeros, zeros);
            for (step, &key) in steps.iter().zip(key) {
                unroll!(4, vector in PANEL / S::LANES => {
                    changes[vector] = simd.mul_add(load(simd, &step[vector * S::LANES..]), simd.splat_f32(key), changes[vector]);
                });
            }
            unroll!(4, vector in PANEL / S::LANES => {
                let missing = simd.mul_add(changes[vector], recalled_scale, load(simd, &value[vector * S::LANES..]));
                changes[vector] = simd.mul(missing, change_scale);
            });
            for ((step, &key), &query) in steps.iter_mut().zip(key).zip(query) {
                unroll!(4, vector in PANEL / S::LANES => {
                    let place = &mut step[vector * S::LANES..];
                    let memory = simd.mul_add(changes[vector], simd.splat_f32(key), simd.mul(load(simd, place), kept));
                    store(simd, place, memory);
                    sums[vector] = simd.mul_add(memory, simd.splat_f32(query), sums[vector]);
                });
            }
            unroll!(4, vector in PANEL / S::LANES => {
                store(simd, &mut out[vector * S::LANES..], simd.mul(sums[vector], simd.splat_f32(query_scale)));
            });
        }
    }
}
