//! Finds the matrices that share an input, and what made that input.

use minnow_engine::{
    plan::{BufferId, Op},
    spec::Heads,
    weights::WeightId,
};

use super::{Pass, RESIDUAL, Segment};

/// Matrices that multiply the same values.
#[derive(Clone, Debug)]
pub struct Stage {
    /// The first operation that does so.
    pub at: usize,
    pub input: BufferId,
    pub matrices: Vec<WeightId>,
    pub fold: Option<Fold>,
    /// If its one product is only added to the residual stream, the factor of that.
    pub residual_factor: Option<f32>,
}

/// Weights that can scale each column of a stage's input, and change nothing else.
#[derive(Clone, Debug)]
pub struct Fold {
    /// A vector has a value for each column, and a matrix has a row.
    pub weights: Vec<WeightId>,
    /// For the output of attention, where query heads share the rows of their values.
    pub heads: Option<Heads>,
}

impl Fold {
    /// The row or the value that a column of the input comes from.
    pub fn source(&self, column: usize) -> usize {
        self.heads
            .map_or(column, |heads| column / heads.size / heads.group() * heads.size + column % heads.size)
    }
}

/// The input of an operation's products, and the matrices that take it.
pub fn products(op: Op) -> Option<(BufferId, Vec<WeightId>)> {
    match op {
        Op::MatMul { input, weight, .. } => Some((input, vec![weight])),
        Op::Experts { input, experts, .. } => Some((input, vec![experts.gate, experts.up])),
        _ => None,
    }
}

impl Pass {
    pub fn stages(&self, segment: &Segment) -> Vec<Stage> {
        let mut stages: Vec<Stage> = Vec::new();
        for at in segment.ops.clone() {
            let Some((input, matrices)) = products(self.plan.ops[at]) else { continue };
            let writer = self.writer(segment, input, at);
            let same = stages.iter_mut().find(|stage| stage.input == input && writer < Some(stage.at));
            if let Some(stage) = same {
                stage.matrices.extend(matrices);
                continue;
            }
            let residual_factor = match self.plan.ops[at..segment.ops.end] {
                [Op::MatMul { .. }, Op::Add { factor, sum: RESIDUAL, .. }] if factor != 0.0 => Some(factor),
                _ => None,
            };
            let fold = writer.and_then(|writer| self.fold(segment, writer));
            stages.push(Stage { at, input, matrices, fold, residual_factor });
        }
        stages
    }

    /// The last operation of the segment to fill a buffer before `at`.
    fn writer(&self, segment: &Segment, buffer: BufferId, at: usize) -> Option<usize> {
        (segment.ops.start..at).rfind(|&earlier| self.plan.ops[earlier].writes() == Some(buffer))
    }

    fn fold(&self, segment: &Segment, writer: usize) -> Option<Fold> {
        let product = |buffer, at| match self.plan.ops[self.writer(segment, buffer, at)?] {
            Op::MatMul { weight, bias, .. } if !segment.outputs.contains(&buffer) => {
                Some([weight].into_iter().chain(bias).collect())
            }
            _ => None,
        };
        match self.plan.ops[writer] {
            Op::Norm { input, norm, out } if input != out && norm.size == self.plan.buffers[out] => {
                Some(Fold { weights: [norm.gains?].into_iter().chain(norm.bias).collect(), heads: None })
            }
            Op::Activate { times: Some((times, 0)), .. } => {
                Some(Fold { weights: product(times, writer)?, heads: None })
            }
            Op::Attention { cache, .. } => {
                let Op::CacheWrite { value, .. } = self.plan.ops[writer - 1] else { return None };
                Some(Fold { weights: product(value, writer)?, heads: Some(self.plan.caches[cache].heads) })
            }
            _ => None,
        }
    }
}
