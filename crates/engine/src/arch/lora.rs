//! Adds a LoRA adapter's tensors to a spec, from a GGUF file in llama.cpp's adapter format.

use alloc::{format, vec::Vec};

use crate::{
    Result, bail, ensure,
    gguf::{Header, TensorInfo},
    lora::{AdapterId, LoraDelta, is_adapter},
    plan::{Op, Plan},
    spec::ModelSpec,
    weights::{Weight, WeightId, WeightSource},
};

const MAX_RANK: u64 = 4096;

impl ModelSpec {
    /// Adds the LoRA adapter that `header` describes, whose file is shard number `shard`. `base` is the base
    /// model's tensors.
    pub fn add_lora(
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
        let architecture = metadata.string("general.architecture")?.unwrap_or("");
        let ours = self.architecture;
        ensure!(
            architecture == ours,
            InvalidArgument,
            "it is for a {architecture} model, and this one is {ours}"
        );
        ensure!(
            self.matrix_scales.is_empty(),
            UnsupportedModel,
            "a model with NVFP4 scales takes no adapters"
        );
        let alpha = metadata.float("adapter.lora.alpha")?.filter(|&alpha| alpha != 0.0);
        let matmul_weight = |op: &Op| if let Op::MatMul { weight, .. } = op { Some(*weight) } else { None };
        let mut matrices: Vec<_> = Plan::new(self).ops.iter().filter_map(matmul_weight).collect();
        matrices.retain(|&matrix| matrix != self.input.tokens);
        matrices.sort_unstable();
        matrices.dedup();

        let find = |name: &str| header.tensors.iter().find(|tensor| tensor.name == name);
        for tensor in &header.tensors {
            let (name, suffix) = tensor.name.rsplit_once('.').unwrap_or_default();
            let pair = ["lora_a", "lora_b"].map(|suffix| find(&format!("{name}.{suffix}")));
            let targets: Vec<_> =
                matrices.iter().copied().filter(|&id| self.sources[id].tensor == name).collect();
            let base_tensor = base.iter().find(|tensor| tensor.name == name).filter(|_| !targets.is_empty());
            let ([Some(lora_a), Some(lora_b)], Some(base_tensor), "lora_a" | "lora_b") =
                (pair, base_tensor, suffix)
            else {
                bail!(
                    InvalidArgument,
                    "its tensor {} is not one of a pair of LoRA matrices for a dense layer",
                    tensor.name
                );
            };
            let rank = lora_b.shape.first().copied().unwrap_or(0);
            let dimension = |tensor: &TensorInfo, axis: usize| tensor.shape.get(axis).copied().unwrap_or(1);
            ensure!(
                (1..=MAX_RANK).contains(&rank)
                    && [dimension(lora_a, 0), dimension(lora_a, 1), lora_a.elements()]
                        == [dimension(base_tensor, 0), rank, dimension(base_tensor, 0) * rank]
                    && [dimension(lora_b, 1), lora_b.elements()]
                        == [dimension(base_tensor, 1), dimension(base_tensor, 1) * rank],
                InvalidArgument,
                "its LoRA update to {name} does not have that matrix's shape, so it is for another model"
            );
            let scale = alpha.map_or(1.0, |alpha| alpha / rank as f32);
            for matrix in targets.into_iter().filter(|_| suffix == "lora_a") {
                // Each matrix of a fused tensor takes all of A, and its own rows of B.
                let Weight { columns, rows, .. } = self.weights[matrix];
                let rank = rank as usize;
                let WeightSource { offset, run_rows, run_stride, .. } = self.sources[matrix];
                let first_row = (offset - base_tensor.offset) / self.weights[matrix].row_bytes() as u64;
                let lora_a = self.add_matrix((lora_a, shard), [columns, rank], 0, [rank; 2]);
                let lora_b =
                    self.add_matrix((lora_b, shard), [rank, rows], first_row, [run_rows, run_stride]);
                self.lora_deltas.push(LoraDelta { adapter, matrix, lora_a, lora_b, scale });
            }
        }
        Ok(())
    }

    fn add_matrix(
        &mut self,
        (tensor, shard): (&TensorInfo, usize),
        [columns, rows]: [usize; 2],
        first_row: u64,
        [run_rows, run_stride]: [usize; 2],
    ) -> WeightId {
        let weight = Weight { kind: tensor.kind, columns, rows, is_matrix: true };
        let offset = tensor.offset + first_row * weight.row_bytes() as u64;
        self.sources.push(WeightSource { tensor: tensor.name.clone(), shard, offset, run_rows, run_stride });
        self.weights.push(weight);
        self.weights.len() - 1
    }
}
