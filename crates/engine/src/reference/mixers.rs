//! The token mixers, which carry information between positions: attention, convolutions and recurrences.

use alloc::{vec, vec::Vec};
use core::{iter::repeat_n, mem};

use super::{Matrix, Reference, dot};
use crate::{
    activation::{Activation, sigmoid, softplus},
    batch::{BlockTable, Row},
    kv_cache::PAGE_TOKENS,
    plan::BufferId,
    spec::{AttentionMask, Conv1d, ConvKind, DeltaRule, Norm, ScoreParams, SelectiveScan, Wkv7},
};

/// Copies a sequence's input state to its output state, and returns that to be updated in place.
fn load_state<'a>(states: &'a mut Matrix, block_table: &BlockTable) -> &'a mut Vec<f32> {
    let zeros = vec![0.0; states[0].len()];
    states[block_table.state_out as usize] =
        block_table.state_in.map_or(zeros, |before| states[before as usize].clone());
    &mut states[block_table.state_out as usize]
}

impl Reference {
    /// Attention for one row, with GQA. `queries` and the result: `[query_heads × head_size]`.
    pub(super) fn attention(
        &self,
        cache: usize,
        mask: AttentionMask,
        ScoreParams { scale, softcap }: ScoreParams,
        row: &Row,
        queries: &[f32],
    ) -> Vec<f32> {
        let heads = self.plan.kv_caches[cache].heads;
        let softcap = softcap.map_or(Activation::IDENTITY, Activation::Softcap);
        let visible = self.batch.attended_positions(row, mask).map(|position| {
            let (page, offset) = self.batch.locate(row.sequence, position, mask);
            &self.kv_caches[cache][page * PAGE_TOKENS + offset]
        });
        let mut out = vec![0.0; queries.len()];
        for (head, (query, out)) in queries.chunks(heads.size).zip(out.chunks_mut(heads.size)).enumerate() {
            let start = head / heads.group_size() * heads.size;
            let scores: Vec<f32> =
                visible.clone().map(|[key, _]| softcap.apply(dot(query, &key[start..]) * scale)).collect();
            let max_score = scores.iter().copied().fold(f32::MIN, f32::max);
            let total: f32 = scores.iter().map(|score| libm::expf(score - max_score)).sum();
            for (score, [_, value]) in scores.iter().zip(visible.clone()) {
                let probability = libm::expf(score - max_score) / total;
                out.iter_mut().zip(&value[start..]).for_each(|(out, value)| *out += probability * value);
            }
        }
        out
    }

    pub(super) fn conv1d(&mut self, state: usize, input: BufferId, conv: Conv1d) -> Matrix {
        let weight = self.weight_row(conv.weight, 0);
        let width = self.plan.buffers[input];
        let zeros = vec![0.0; width];
        // A centred convolution is a causal one whose results come a token late.
        let delay = usize::from(conv.kind == ConvKind::Centred);
        let mut out = Vec::new();
        for (block_table, rows) in self.batch.sequence_rows() {
            let history = load_state(&mut self.states[state], block_table);
            for (step, row) in self.buffers[input][rows].iter().chain(repeat_n(&zeros, delay)).enumerate() {
                history.extend_from_slice(row);
                let term = |channel: usize, tap: usize| {
                    history[tap * width + channel] * conv.tap(&weight, channel, tap)
                };
                let result = |channel| (0..conv.kernel_size).map(|tap| term(channel, tap)).sum();
                if step >= delay {
                    out.push((0..width).map(result).collect());
                }
                history.drain(..width);
            }
        }
        out
    }

    pub(super) fn selective_scan(
        &mut self,
        state: usize,
        [x, dt]: [BufferId; 2],
        b_and_c: [(BufferId, usize); 2],
        scan: SelectiveScan,
    ) -> Matrix {
        let [a, d] = [scan.a, scan.d].map(|id| self.weight_row(id, 0));
        let mut out = vec![Vec::new(); self.batch.rows.len()];
        for (block_table, rows) in self.batch.sequence_rows() {
            let states = load_state(&mut self.states[state], block_table);
            for (channel, state) in states.chunks_mut(scan.state_size).enumerate() {
                let head = channel / scan.head_size;
                for row in rows.clone() {
                    let x = self.buffers[x][row][channel];
                    let step = softplus(self.buffers[dt][row][head]);
                    let [b, c] = b_and_c
                        .map(|(id, first)| &self.buffers[id][row][first + scan.group_start(channel)..]);
                    for (index, h) in state.iter_mut().enumerate() {
                        let rate =
                            a[if scan.has_rate_per_state() { head * scan.state_size + index } else { head }];
                        *h = libm::expf(-rate.abs() * step) * *h + step * x * b[index];
                    }
                    out[row].push(dot(state, c) + d[head] * x);
                }
            }
        }
        out
    }

    pub(super) fn wkv7(
        &mut self,
        state: usize,
        receptance: BufferId,
        inputs: [BufferId; 4],
        wkv: Wkv7,
    ) -> Matrix {
        const SIZE: usize = Wkv7::HEAD_SIZE;
        let each = |value: &dyn Fn(usize) -> f32| (0..SIZE).map(value).collect::<Vec<_>>();
        let weights = wkv.weights().map(|id| self.weight_row(id, 0));
        let norm = Norm { is_layer_norm: true, ..Norm::rms(SIZE, Wkv7::NORM_EPSILON) };
        let mut out = vec![Vec::new(); self.batch.rows.len()];
        let mut states = mem::take(&mut self.states[state]);
        for (block_table, rows) in self.batch.sequence_rows() {
            for (head, state) in load_state(&mut states, block_table).chunks_mut(SIZE * SIZE).enumerate() {
                let [removal_key, replacement_key, bonus, norm_weight, norm_bias] =
                    weights.each_ref().map(|weight| &weight[head * SIZE..]);
                for row in rows.clone() {
                    let of_head = |buffer: BufferId| &self.buffers[buffer][row][head * SIZE..][..SIZE];
                    let receptance = of_head(receptance);
                    let [key, value, decay, learning_rate] = inputs.map(of_head);
                    let decay = each(&|at| libm::expf(-Wkv7::DECAY_SCALE * sigmoid(decay[at])));
                    let rate = each(&|at| sigmoid(learning_rate[at]));
                    let removed = each(&|at| key[at] * removal_key[at]);
                    let length = libm::sqrtf(dot(&removed, &removed).max(Wkv7::MIN_SQUARED_LENGTH));
                    let removed = each(&|at| removed[at] / length);
                    let key = each(&|at| key[at] * (1.0 + (rate[at] - 1.0) * replacement_key[at]));
                    for (state_row, value) in state.chunks_mut(SIZE).zip(value) {
                        let recalled = dot(state_row, &removed);
                        for (at, x) in state_row.iter_mut().enumerate() {
                            *x = *x * decay[at] - recalled * removed[at] * rate[at] + value * key[at];
                        }
                    }
                    let read = self.normalise(&each(&|at| dot(&state[at * SIZE..], receptance)), norm);
                    let bonus = dot(receptance, &each(&|at| key[at] * bonus[at]));
                    out[row]
                        .extend(each(&|at| read[at] * norm_weight[at] + norm_bias[at] + bonus * value[at]));
                }
            }
        }
        self.states[state] = states;
        out
    }

    pub(super) fn gated_delta_net(&mut self, state: usize, inputs: [BufferId; 3], rule: DeltaRule) -> Matrix {
        let decay_rates = self.weight_row(rule.decay_rates, 0);
        let size = rule.head_size;
        let [qkv, decay, beta] = inputs.map(|buffer| &self.buffers[buffer]);
        let l2_normalise = |x: &[f32]| -> Vec<f32> {
            let length = libm::sqrtf(dot(x, x) + DeltaRule::EPSILON);
            x.iter().map(|x| x / length).collect()
        };
        let mut out = vec![Vec::new(); qkv.len()];
        for (block_table, rows) in self.batch.sequence_rows() {
            for (head, state) in
                load_state(&mut self.states[state], block_table).chunks_mut(size * size).enumerate()
            {
                for row in rows.clone() {
                    let [query, key, value] = rule.columns(head).map(|first| &qkv[row][first..][..size]);
                    let query = l2_normalise(query);
                    let key = l2_normalise(key);
                    let alpha = DeltaRule::decay_factor(decay_rates[head], decay[row][head]);
                    // The delta rule moves each row of the state so that its product with the key nears that
                    // element of the value.
                    for (state_row, value) in state.chunks_mut(size).zip(value) {
                        let delta = (value - alpha * dot(state_row, &key)) * sigmoid(beta[row][head]);
                        state_row.iter_mut().zip(&key).for_each(|(x, key)| *x = alpha * *x + delta * key);
                        out[row].push(dot(state_row, &query) / libm::sqrtf(size as f32));
                    }
                }
            }
        }
        out
    }
}
