//! One token's step of a depthwise convolution and of each recurrence: the gated delta rule, Mamba's selective
//! scan and RWKV-7's. They work on slices, so they are always safe to run.

use std::f32::consts::LOG2_E;

use minnow_engine::{
    activation::sigmoid,
    spec::{DeltaRule, SelectiveScan, Wkv7},
};

use super::{
    PANEL,
    rowwise::{Exp2, dot, load, store},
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
    /// Empty if there is none.
    pub bias: &'a [f32],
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
        oldest.iter_mut().zip(self.bias).for_each(|(sum, bias)| *sum += bias);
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

/// One step of the [`SelectiveScan`], for a panel of channels.
pub struct ScanStep<'a> {
    /// `[state_size][PANEL]`.
    pub state: &'a mut [f32],
    /// `[PANEL]`.
    pub x: &'a [f32],
    /// Δ, after its softplus.
    pub step: [f32; PANEL],
    /// `|A|`: one for the whole panel, or `[state_size][PANEL]`.
    pub rates: &'a [f32],
    /// `[state_size]`.
    pub b: &'a [f32],
    pub c: &'a [f32],
    /// `[PANEL]`. It starts as D.
    pub out: &'a mut [f32],
}

impl Kernel for ScanStep<'_> {
    type Output = ();

    #[inline(always)]
    unsafe fn run<S: Simd>(self, simd: S) {
        const { assert!(SelectiveScan::SIZE_MULTIPLE == PANEL, "a group is whole panels") };
        let exp2 = Exp2::new(simd);
        let [mut inputs, mut powers, mut sums] = [[simd.splat(0); 4]; 3];
        unroll!(4, vector in PANEL / S::LANES => {
            let at = vector * S::LANES;
            let x = load(simd, &self.x[at..]);
            let step = load(simd, &self.step[at..]);
            inputs[vector] = simd.mul(x, step);
            powers[vector] = simd.mul(step, simd.splat_f32(-LOG2_E));
            sums[vector] = simd.mul(x, load(simd, &self.out[at..]));
        });
        let cells = self.state.as_chunks_mut::<PANEL>().0.iter_mut().zip(self.b.iter().zip(self.c));
        if let &[rate] = self.rates {
            let decay = exp2.of(simd.mul(powers[0], simd.splat_f32(rate)));
            for (cell, (&b, &c)) in cells {
                unroll!(4, vector in PANEL / S::LANES => {
                    let cell = &mut cell[vector * S::LANES..];
                    sums[vector] = scan_cell(simd, cell, [decay, inputs[vector], sums[vector]], [b, c]);
                });
            }
        } else {
            for ((cell, (&b, &c)), rates) in cells.zip(self.rates.as_chunks::<PANEL>().0) {
                unroll!(4, vector in PANEL / S::LANES => {
                    let at = vector * S::LANES;
                    let decay = exp2.of(simd.mul(powers[vector], load(simd, &rates[at..])));
                    sums[vector] = scan_cell(simd, &mut cell[at..], [decay, inputs[vector], sums[vector]], [b, c]);
                });
            }
        }
        unroll!(4, vector in PANEL / S::LANES => store(simd, &mut self.out[vector * S::LANES..], sums[vector]));
    }
}

/// `h = decay × h + input × b` for one vector of a state. Returns `sum + h × c`.
#[inline(always)]
fn scan_cell<S: Simd>(simd: S, cell: &mut [f32], [decay, input, sum]: [S::V; 3], [b, c]: [f32; 2]) -> S::V {
    let updated = simd.mul_add(load(simd, cell), decay, simd.mul(input, simd.splat_f32(b)));
    store(simd, cell, updated);
    simd.mul_add(updated, simd.splat_f32(c), sum)
}

type Head = [f32; Wkv7::HEAD_SIZE];

/// The state update of [`Wkv7`] for one head: `S = S diag(decay) + (S removed) replacedᵀ + value keyᵀ`. It gives
/// `S receptance`.
pub struct Wkv7Step<'a> {
    /// `[value / PANEL][key][PANEL]`.
    pub state: &'a mut [f32],
    pub receptance: &'a Head,
    pub key: &'a Head,
    pub value: &'a Head,
    /// The base-2 logarithm of each key dimension's decay.
    pub log_decay: &'a Head,
    pub removed: &'a Head,
    pub replaced: &'a Head,
}

impl Kernel for Wkv7Step<'_> {
    type Output = Head;

    #[inline(always)]
    unsafe fn run<S: Simd>(self, simd: S) -> Head {
        let exp2 = Exp2::new(simd);
        let mut decay = *self.log_decay;
        for powers in decay.chunks_exact_mut(S::LANES) {
            store(simd, powers, exp2.of(load(simd, powers)));
        }
        let mut out = *self.value;
        let panels = self.state.as_chunks_mut::<PANEL>().0.as_chunks_mut::<{ Wkv7::HEAD_SIZE }>().0;
        for (cells, out) in panels.iter_mut().zip(out.as_chunks_mut::<PANEL>().0) {
            let [mut recalled, mut sums] = [[simd.splat(0); 4]; 2];
            for (cell, &removed) in cells.iter().zip(self.removed) {
                unroll!(4, vector in PANEL / S::LANES => {
                    recalled[vector] = simd.mul_add(load(simd, &cell[vector * S::LANES..]), simd.splat_f32(removed), recalled[vector]);
                });
            }
            for (at, cell) in cells.iter_mut().enumerate() {
                unroll!(4, vector in PANEL / S::LANES => {
                    let cell = &mut cell[vector * S::LANES..];
                    let written = simd.mul(load(simd, &out[vector * S::LANES..]), simd.splat_f32(self.key[at]));
                    let added = simd.mul_add(recalled[vector], simd.splat_f32(self.replaced[at]), written);
                    let updated = simd.mul_add(load(simd, cell), simd.splat_f32(decay[at]), added);
                    store(simd, cell, updated);
                    sums[vector] = simd.mul_add(updated, simd.splat_f32(self.receptance[at]), sums[vector]);
                });
            }
            unroll!(4, vector in PANEL / S::LANES => store(simd, &mut out[vector * S::LANES..], sums[vector]));
        }
        out
    }
}
