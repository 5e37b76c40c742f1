//! The token mixers, which carry information between positions: attention, causal convolution and Gated
//! DeltaNet.

use alloc::{vec, vec::Vec};

use super::{Matrix, Reference, dot};
use crate::{
    activation::{Activation, sigmoid},
    batch::{BlockTable, Row},
    kv_cache::PAGE_TOKENS,
    plan::BufferId,
    spec::{DeltaRule, KvCacheShape, ScoreParams},
    weights::WeightId,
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
        ScoreParams { scale, softcap }: ScoreParams,
        row: &Row,
        queries: &[f32],
    ) -> Vec<f32> {
        let KvCacheShape { heads, mask } = self.plan.kv_caches[cache];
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

    pub(super) fn causal_conv(&mut self, state: usize, buffer: BufferId, conv_weight: WeightId) {
        let conv_weight = self.weight_row(conv_weight, 0);
        let width = self.plan.buffers[buffer];
        for (block_table, rows) in self.batch.sequence_rows() {
            let history = load_state(&mut self.states[state], block_table);
            for row in &mut self.buffers[buffer][rows] {
                history.extend_from_slice(row);
                for (column, (out, conv_weight)) in
                    row.iter_mut().zip(conv_weight.chunks(conv_weight.len() / width)).enumerate()
                {
                    *out = history[column..]
                        .iter()
                        .step_by(width)
                        .zip(conv_weight)
                        .map(|(x, tap)| x * tap)
                        .sum();
                }
                history.drain(..width);
            }
        }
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
