use alloc::{vec, vec::Vec};

use super::BufferId;
use crate::{
    activation::Activation,
    adapter::Adaptation,
    backend::Row,
    rope::Rope,
    spec::{DeltaRule, Experts, Norm, Scores},
    weights::WeightId,
};

/// Which row of a table a row of the batch gets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub enum Index {
    Token,
    Position,
    Zero,
}

impl Index {
    pub fn of(self, row: &Row) -> usize {
        match self {
            Self::Token => row.token as usize,
            Self::Position => row.position as usize,
            Self::Zero => 0,
        }
    }
}

/// The reference back end defines what each of these computes.
#[derive(Clone, Copy, Debug, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub enum Op {
    Embed {
        table: WeightId,
        index: Index,
        out: BufferId,
    },
    /// Takes one of the batch's inputs, such as the residual stream from another back end.
    Receive {
        index: usize,
        out: BufferId,
    },
    /// The two buffers may be the same.
    Norm {
        input: BufferId,
        norm: Norm,
        out: BufferId,
    },
    MatMul {
        input: BufferId,
        weight: WeightId,
        bias: Option<WeightId>,
        out: BufferId,
    },
    /// Adds to a product, in the rows whose sequences have the adapter.
    Adapt {
        input: BufferId,
        adaptation: Adaptation,
        sum: BufferId,
    },
    Rope {
        buffer: BufferId,
        head_size: usize,
        rope: Rope,
    },
    /// Stores each row's key and value, as the plan's cache type, at its position in its sequence's pages.
    CacheWrite {
        cache: usize,
        key: BufferId,
        value: BufferId,
    },
    /// Drops the rows that need no logits from the batch, and from each of [`Plan::kept`](super::Plan::kept).
    KeepOutputRows,
    Attention {
        cache: usize,
        query: BufferId,
        scores: Scores,
        out: BufferId,
    },
    /// `buffer = activation(buffer) × times`, which is a buffer and the first of its columns to use.
    Activate {
        buffer: BufferId,
        activation: Activation,
        times: Option<(BufferId, usize)>,
    },
    /// `sum += factor × input`.
    Add {
        input: BufferId,
        factor: f32,
        sum: BufferId,
    },
    /// Multiplies by a vector's one value.
    Scale {
        buffer: BufferId,
        by: WeightId,
    },
    /// Replaces each value with a weighted sum of its column's latest ones. `taps` has each column's weights in
    /// turn, oldest first. The state is the rows before.
    Convolve {
        state: usize,
        buffer: BufferId,
        taps: WeightId,
    },
    /// `decay` and `strength` have a column for each value head.
    Recur {
        state: usize,
        mixed: BufferId,
        decay: BufferId,
        strength: BufferId,
        rule: DeltaRule,
        out: BufferId,
    },
    Experts {
        input: BufferId,
        scores: BufferId,
        experts: Experts,
        out: BufferId,
    },
}

impl Op {
    /// The buffers whose contents it needs.
    pub fn reads(self) -> Vec<BufferId> {
        match self {
            Self::Embed { .. } | Self::Receive { .. } | Self::KeepOutputRows => Vec::new(),
            Self::Norm { input: buffer, .. }
            | Self::MatMul { input: buffer, .. }
            | Self::Rope { buffer, .. }
            | Self::Attention { query: buffer, .. }
            | Self::Activate { buffer, times: None, .. }
            | Self::Scale { buffer, .. }
            | Self::Convolve { buffer, .. } => vec![buffer],
            Self::CacheWrite { key: first, value: second, .. }
            | Self::Activate { buffer: first, times: Some((second, _)), .. }
            | Self::Add { input: first, sum: second, .. }
            | Self::Adapt { input: first, sum: second, .. }
            | Self::Experts { input: first, scores: second, .. } => vec![first, second],
            Self::Recur { mixed, decay, strength, .. } => vec![mixed, decay, strength],
        }
    }

    /// The buffer that it fills with new values.
    pub fn writes(self) -> Option<BufferId> {
        match self {
            Self::Embed { out, .. }
            | Self::Receive { out, .. }
            | Self::Norm { out, .. }
            | Self::MatMul { out, .. }
            | Self::Attention { out, .. }
            | Self::Recur { out, .. }
            | Self::Experts { out, .. }
            | Self::Rope { buffer: out, .. }
            | Self::Activate { buffer: out, .. }
            | Self::Scale { buffer: out, .. }
            | Self::Convolve { buffer: out, .. }
            | Self::Adapt { sum: out, .. }
            | Self::Add { sum: out, .. } => Some(out),
            Self::CacheWrite { .. } | Self::KeepOutputRows => None,
        }
    }

    pub fn weights(self) -> impl Iterator<Item = WeightId> {
        let weights = match self {
            Self::Embed { table: weight, .. }
            | Self::Scale { by: weight, .. }
            | Self::Convolve { taps: weight, .. }
            | Self::Recur { rule: DeltaRule { rates: weight, .. }, .. } => [Some(weight), None, None],
            Self::MatMul { weight, bias, .. } => [Some(weight), bias, None],
            Self::Adapt { adaptation, .. } => [Some(adaptation.down), Some(adaptation.up), None],
            Self::Norm { norm, .. } => [norm.gains, norm.bias, None],
            Self::Rope { rope, .. } => [rope.divisors, None, None],
            Self::Experts { experts, .. } => [experts.gate, experts.up, experts.down].map(Some),
            Self::Receive { .. }
            | Self::CacheWrite { .. }
            | Self::KeepOutputRows
            | Self::Attention { .. }
            | Self::Activate { .. }
            | Self::Add { .. } => [None; 3],
        };
        weights.into_iter().flatten()
    }

    /// Whether it stores something for later batches, and so needs every row.
    pub fn remembers(self) -> bool {
        matches!(self, Self::CacheWrite { .. } | Self::Convolve { .. } | Self::Recur { .. })
    }
}
