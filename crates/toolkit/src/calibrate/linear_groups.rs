//! Finds, from the plan alone, the linear layers that share an input (such as Q, K and V), and the weights before
//! them that can absorb a per-channel scale of that input, as AWQ needs.

use minnow_engine::{
    plan::{BufferId, Op},
    spec::Heads,
    weights::WeightId,
};

use crate::common::segments::{RESIDUAL, Segment, SegmentedPlan};

/// Linear layers with the same input, and so the same Hessian.
#[derive(Clone, Debug)]
pub struct LinearGroup {
    /// The index of the group's first operation.
    pub at: usize,
    pub input: BufferId,
    pub matrices: Vec<WeightId>,
    pub fold: Option<ScaleFold>,
    /// If the group is one matrix whose output is only added to the residual stream, the factor in that addition.
    pub residual_factor: Option<f32>,
}

/// The weights that can scale each channel of a group's input and change nothing else: those of the norm before it,
/// of the FFN's up projection, or of the value projection.
#[derive(Clone, Debug)]
pub struct ScaleFold {
    /// Each has an element (a vector) or a row (a matrix) for each channel.
    pub weights: Vec<WeightId>,
    /// For attention's output, where GQA makes several query heads share the rows of one value head.
    pub heads: Option<Heads>,
}

impl ScaleFold {
    /// The row or element of `weights` that makes an input channel.
    pub fn source(&self, column: usize) -> usize {
        self.heads.map_or(column, |heads| {
            column / heads.size / heads.group_size() * heads.size + column % heads.size
        })
    }
}

/// The input buffer of a matmul or an MoE operation, and the matrices that multiply it.
fn linear_inputs(op: Op) -> Option<(BufferId, Vec<WeightId>)> {
    match op {
        Op::MatMul { input, weight, .. } => Some((input, vec![weight])),
        Op::Moe { input, experts, .. } => Some((input, vec![experts.gate, experts.up])),
        _ => None,
    }
}

impl SegmentedPlan {
    pub fn linear_groups(&self, segment: &Segment) -> Vec<LinearGroup> {
        let mut groups: Vec<LinearGroup> = Vec::new();
        for at in segment.ops.clone() {
            let Some((input, matrices)) = linear_inputs(self.plan.ops[at]) else { continue };
            let last_writer = self.last_writer(segment, input, at);
            let same = groups.iter_mut().find(|group| group.input == input && last_writer < Some(group.at));
            if let Some(group) = same {
                group.matrices.extend(matrices);
                continue;
            }
            let residual_factor = match self.plan.ops[at..segment.ops.end] {
                [Op::MatMul { .. }, Op::Add { factor, sum: RESIDUAL, .. }] if factor != 0.0 => Some(factor),
                _ => None,
            };
            let fold = last_writer.and_then(|last_writer| self.fold(segment, last_writer));
            groups.push(LinearGroup { at, input, matrices, fold, residual_factor });
        }
        groups
    }

    /// The last operation of the segment to fill a buffer before `at`.
    fn last_writer(&self, segment: &Segment, buffer: BufferId, at: usize) -> Option<usize> {
        (segment.ops.start..at).rfind(|&earlier| self.plan.ops[earlier].writes() == Some(buffer))
    }

    fn fold(&self, segment: &Segment, last_writer: usize) -> Option<ScaleFold> {
        let product = |buffer, at| match self.plan.ops[self.last_writer(segment, buffer, at)?] {
            Op::MatMul { weight, bias, .. } if !segment.outputs.contains(&buffer) => {
                Some([weight].into_iter().chain(bias).collect())
            }
            _ => None,
        };
        match self.plan.ops[last_writer] {
            Op::Norm { input, norm, out } if input != out && norm.size == self.plan.buffers[out] => {
                Some(ScaleFold {
                    weights: [norm.weight?].into_iter().chain(norm.bias).collect(),
                    heads: None,
                })
            }
            Op::Activate { multiplier: Some((multiplier, 0)), .. } => {
                Some(ScaleFold { weights: product(multiplier, last_writer)?, heads: None })
            }
            Op::Attention { cache, .. } => {
                let Op::KvCacheWrite { value, .. } = self.plan.ops[last_writer - 1] else { return None };
                Some(ScaleFold {
                    weights: product(value, last_writer)?,
                    heads: Some(self.plan.kv_caches[cache].heads),
                })
            }
            _ => None,
        }
    }
}
