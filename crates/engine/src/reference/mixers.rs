//! The operations through which a row learns of other rows.

use alloc::{vec, vec::Vec};

use super::{Matrix, Reference, dot};
use crate::{
    activation::{Activation, sigmoid},
    backend::{Places, Row},
    pages::PAGE_TOKENS,
    plan::BufferId,
    spec::{CacheShape, DeltaRule, Scores},
    weights::WeightId,
};

/// Puts the state that a sequence continues where its next one goes.
fn resume<'a>(states: &'a mut Matrix, places: &Places) -> &'a mut Vec<f32> {
    let zeros = vec![0.0; states[0].len()];
    states[places.state_after as usize] =
        places.state_before.map_or(zeros, |before| states[before as usize].clone());
    &mut states[places.state_after as usize]
}

impl Reference {
    pub(super) fn attend(
        &self,
        cache: usize,
        Scores { scale, cap }: Scores,
        row: &Row,
        queries: &[f32],
    ) -> Vec<f32> {
        let CacheShape { heads, reach } = self.plan.caches[cache];
        let limit = cap.map_or(Activation::IDENTITY, Activation::Cap);
        let visible = self.batch.visible(row, reach).map(|position| {
            let (page, slot) = self.batch.locate(row.sequence, position, reach);
            &self.caches[cache][page * PAGE_TOKENS + slot]
        });
        let mut out = vec![0.0; queries.len()];
        for (head, (query, out)) in queries.chunks(heads.size).zip(out.chunks_mut(heads.size)).enumerate() {
            let start = head / heads.group() * heads.size;
            let scores: Vec<f32> =
                visible.clone().map(|[key, _]| limit.of(dot(query, &key[start..]) * scale)).collect();
            let highest = scores.iter().copied().fold(f32::MIN, f32::max);
            let total: f32 = scores.iter().map(|score| libm::expf(score - highest)).sum();
            for (score, [_, value]) in scores.iter().zip(visible.clone()) {
                let share = libm::expf(score - highest) / total;
                out.iter_mut().zip(&value[start..]).for_each(|(out, value)| *out += share * value);
            }
        }
        out
    }

    pub(super) fn convolve(&mut self, state: usize, buffer: BufferId, taps: WeightId) {
        let (taps, width) = (self.weight_row(taps, 0), self.plan.buffers[buffer]);
        for (places, rows) in self.batch.runs() {
            let history = resume(&mut self.states[state], places);
            for row in &mut self.buffers[buffer][rows] {
                history.extend_from_slice(row);
                for (column, (out, taps)) in row.iter_mut().zip(taps.chunks(taps.len() / width)).enumerate() {
                    *out = history[column..].iter().step_by(width).zip(taps).map(|(x, tap)| x * tap).sum();
                }
                history.drain(..width);
            }
        }
    }

    pub(super) fn recur(&mut self, state: usize, inputs: [BufferId; 3], rule: DeltaRule) -> Matrix {
        let (rates, size) = (self.weight_row(rule.rates, 0), rule.size);
        let [mixed, decay, strength] = inputs.map(|buffer| &self.buffers[buffer]);
        let unit = |x: &[f32]| -> Vec<f32> {
            let length = libm::sqrtf(dot(x, x) + DeltaRule::EPSILON);
            x.iter().map(|x| x / length).collect()
        };
        let mut out = vec![Vec::new(); mixed.len()];
        for (places, rows) in self.batch.runs() {
            for (head, state) in resume(&mut self.states[state], places).chunks_mut(size * size).enumerate() {
                for row in rows.clone() {
                    let [query, key, value] = rule.columns(head).map(|first| &mixed[row][first..][..size]);
                    let (query, key, kept) =
                        (unit(query), unit(key), DeltaRule::kept(rates[head], decay[row][head]));
                    // Each value has a memory, which is moved toward giving that value for the key.
                    for (memory, value) in state.chunks_mut(size).zip(value) {
                        let change = (value - kept * dot(memory, &key)) * sigmoid(strength[row][head]);
                        memory.iter_mut().zip(&key).for_each(|(x, key)| *x = kept * *x + change * key);
                        out[row].push(dot(memory, &query) / libm::sqrtf(size as f32));
                    }
                }
            }
        }
        out
    }
}
