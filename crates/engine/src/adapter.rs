//! LoRA adapters: low-rank changes to a model's matrices, which each sequence may take or leave.

use alloc::{format, vec::Vec};

use crate::{
    Result, bail, ensure,
    gguf::{Header, TensorInfo},
    plan::{Op, Plan},
    spec::ModelSpec,
    weights::{Source, Weight, WeightId},
};

/// Counted from 1. A sequence with [`NO_ADAPTER`] gets the model as it is.
pub type AdapterId = u32;
pub const NO_ADAPTER: AdapterId = 0;

/// So that a set of them fits a word.
pub const MAX_ADAPTERS: usize = 31;
const MAX_RANK: u64 = 4096;

/// Adds `scale × up · down` to a matrix.
#[derive(Clone, Copy, Debug, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Adaptation {
    pub adapter: AdapterId,
    pub matrix: WeightId,
    pub down: WeightId,
    pub up: WeightId,
    pub scale: f32,
}

/// Whether a header is an adapter's, and not a model's.
pub fn is_adapter(header: &Header) -> bool {
    header.metadata.string("general.type") == Ok(Some("adapter"))
}

impl ModelSpec {
    /// Adds the adapter that `header` describes, whose file is number `shard`. `base` are the model's tensors.
    pub fn adapt(
        &mut self,
        base: &[TensorInfo],
        header: &Header,
        adapter: AdapterId,
        shard: usize,
    ) -> Result<()> {
        let metadata = &header.metadata;
        ensure!(
            is_adapter(header)
                && metadata.string("adapter.type")? == Some("lora")
                && !header.tensors.is_empty(),
            InvalidArgument,
            "the file is not a LoRA adapter"
        );
        ensure!(
            !metadata.0.contains_key("adapter.alora.invocation_tokens"),
            InvalidArgument,
            "adapters that start at certain tokens are not supported"
        );
        let (architecture, ours) =
            (metadata.string("general.architecture")?.unwrap_or(""), self.architecture);
        ensure!(
            architecture == ours,
            InvalidArgument,
            "it is for a {architecture} model, and this one is {ours}"
        );
        let alpha = metadata.float("adapter.lora.alpha")?.filter(|&alpha| alpha != 0.0);
        let multiplied = |op: &Op| if let Op::MatMul { weight, .. } = op { Some(*weight) } else { None };
        let mut matrices: Vec<_> = Plan::new(self).ops.iter().filter_map(multiplied).collect();
        matrices.retain(|&matrix| matrix != self.input.tokens);
        matrices.sort_unstable();
        matrices.dedup();

        let find = |name: &str| header.tensors.iter().find(|tensor| tensor.name == name);
        for tensor in &header.tensors {
            let (name, half) = tensor.name.rsplit_once('.').unwrap_or_default();
            let halves = ["lora_a", "lora_b"].map(|half| find(&format!("{name}.{half}")));
            let parts: Vec<_> =
                matrices.iter().copied().filter(|&id| self.sources[id].tensor == name).collect();
            let changed = base.iter().find(|tensor| tensor.name == name).filter(|_| !parts.is_empty());
            let ([Some(down), Some(up)], Some(changed), "lora_a" | "lora_b") = (halves, changed, half) else {
                bail!(InvalidArgument, "its tensor {} is not half of a change to a dense layer", tensor.name);
            };
            let rank = up.shape.first().copied().unwrap_or(0);
            let side = |tensor: &TensorInfo, axis: usize| tensor.shape.get(axis).copied().unwrap_or(1);
            ensure!(
                (1..=MAX_RANK).contains(&rank)
                    && [side(down, 0), side(down, 1), down.elements()]
                        == [side(changed, 0), rank, side(changed, 0) * rank]
                    && [side(up, 1), up.elements()] == [side(changed, 1), side(changed, 1) * rank],
                InvalidArgument,
                "its change to {name} does not have that matrix's shape, so it is for another model"
            );
            let scale = alpha.map_or(1.0, |alpha| alpha / rank as f32);
            for matrix in parts.into_iter().filter(|_| half == "lora_a") {
                // Of a tensor that joins several matrices, each takes its own rows of the second half.
                let (Weight { columns, rows, .. }, rank) = (self.weights[matrix], rank as usize);
                let Source { offset, run_rows, run_step, .. } = self.sources[matrix];
                let first_row = (offset - changed.offset) / self.weights[matrix].row_bytes() as u64;
                let down = self.add_matrix((down, shard), [columns, rank], 0, [rank; 2]);
                let up = self.add_matrix((up, shard), [rank, rows], first_row, [run_rows, run_step]);
                self.adaptations.push(Adaptation { adapter, matrix, down, up, scale });
            }
        }
        Ok(())
    }

    fn add_matrix(
        &mut self,
        (tensor, shard): (&TensorInfo, usize),
        [columns, rows]: [usize; 2],
        first_row: u64,
        [run_rows, run_step]: [usize; 2],
    ) -> WeightId {
        let weight = Weight { kind: tensor.kind, columns, rows, is_matrix: true };
        let offset = tensor.offset + first_row * weight.row_bytes() as u64;
        self.sources.push(Source { tensor: tensor.name.clone(), shard, offset, run_rows, run_step });
        self.weights.push(weight);
        self.weights.len() - 1
    }
}
