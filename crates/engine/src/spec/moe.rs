//! A mixture of experts (MoE), and its routing.

use alloc::vec::Vec;

use crate::{
    activation::{Activation, sigmoid},
    weights::WeightId,
};

/// The experts of an MoE layer: gated MLPs, of which each token uses `top_k`.
///
/// Their matrices are stacked. `gate`, `up`: `[count × intermediate_size, hidden_size]`; `down`:
/// `[count × hidden_size, intermediate_size]`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Moe {
    pub count: usize,
    pub top_k: usize,
    pub gating: Gating,
    /// Whether the chosen experts' weights are divided by their sum.
    pub renormalises: bool,
    pub gate: WeightId,
    pub up: WeightId,
    pub down: WeightId,
    pub activation: Activation,
}

/// How the router's logits become the experts' weights.
#[derive(Clone, Copy, Debug, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub enum Gating {
    Softmax,
    /// `selection_bias`, `[count]`, is added to the weights only to choose among them.
    Sigmoid {
        selection_bias: Option<WeightId>,
    },
}

impl Moe {
    pub const MAX_TOP_K: usize = 64;

    pub fn selection_bias(&self) -> Option<WeightId> {
        if let Gating::Sigmoid { selection_bias } = self.gating { selection_bias } else { None }
    }

    /// Top-k routing. Returns the chosen experts, best first, each with its weight.
    pub fn route(&self, router_logits: &[f32], selection_bias: Option<&[f32]>) -> Vec<(usize, f32)> {
        let logits = &router_logits[..self.count];
        let highest = logits.iter().copied().fold(f32::MIN, f32::max);
        let weight = |expert: usize| match self.gating {
            Gating::Softmax => libm::expf(logits[expert] - highest),
            Gating::Sigmoid { .. } => sigmoid(logits[expert]),
        };
        let score =
            |expert: usize| selection_bias.map_or(logits[expert], |bias| weight(expert) + bias[expert]);
        let scores: Vec<f32> = (0..self.count).map(score).collect();
        let mut chosen: Vec<(usize, f32)> = Vec::new();
        while chosen.len() < self.top_k {
            let remaining = (0..self.count).filter(|expert| chosen.iter().all(|other| other.0 != *expert));
            let best = remaining.reduce(|best, next| if scores[next] > scores[best] { next } else { best });
            chosen.extend(best.map(|expert| (expert, weight(expert))));
        }
        let total: f32 = match (self.renormalises, self.gating) {
            (true, _) => chosen.iter().map(|(_, weight)| weight).sum(),
            (false, Gating::Softmax) => (0..self.count).map(weight).sum(),
            (false, Gating::Sigmoid { .. }) => 1.0,
        };
        chosen.iter_mut().for_each(|(_, weight)| *weight /= total.max(f32::MIN_POSITIVE));
        chosen
    }
}
