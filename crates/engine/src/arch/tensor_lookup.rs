//! Looks up tensors by name, checks their shapes, and turns them into weights. It also records which were
//! used, since an unused tensor means that the model is not fully supported.

use alloc::{collections::BTreeMap, format, vec, vec::Vec};

use crate::{
    Result, bail, ensure, error,
    gguf::TensorInfo,
    spec::Linear,
    weights::{LOAD_ROW_MULTIPLE, MAX_DIMENSION, Weight, WeightId, WeightSource},
};

/// The vocabulary size of a miniature.
const MINIATURE_VOCAB_SIZE: usize = 64;

pub struct TensorLookup<'a> {
    tensors: &'a [TensorInfo],
    by_name: BTreeMap<&'a str, usize>,
    is_used: Vec<bool>,
    /// For a [miniature](super::miniature()): tensors take whatever shape is asked for, and keep only their
    /// types.
    pub is_miniature: bool,
    /// See [`ModelSpec::matrix_scales`](crate::spec::ModelSpec::matrix_scales).
    pub matrix_scales: Vec<(WeightId, WeightId)>,
    weights: Vec<Weight>,
    sources: Vec<WeightSource>,
}

impl<'a> TensorLookup<'a> {
    pub fn new(tensors: &'a [TensorInfo], is_miniature: bool) -> Result<Self> {
        let mut by_name = BTreeMap::new();
        for (id, TensorInfo { name, .. }) in tensors.iter().enumerate() {
            ensure!(by_name.insert(&name[..], id).is_none(), CorruptModel, "tensor {name} appears twice");
        }
        let is_used = vec![false; tensors.len()];
        Ok(Self {
            tensors,
            by_name,
            is_used,
            is_miniature,
            matrix_scales: Vec::new(),
            weights: Vec::new(),
            sources: Vec::new(),
        })
    }

    pub fn has(&self, name: &str) -> bool {
        self.by_name.contains_key(name)
    }

    fn find(&self, name: &str) -> Result<usize> {
        self.by_name.get(name).copied().ok_or_else(|| error!(CorruptModel, "tensor {name} is missing"))
    }

    /// The number of rows in an embedding table, which no metadata gives.
    pub fn rows(&self, name: &str) -> Result<usize> {
        let rows = self.tensors[self.find(name)?].shape.get(1).copied().unwrap_or(1);
        Ok(if self.is_miniature { MINIATURE_VOCAB_SIZE } else { usize::try_from(rows).unwrap_or(usize::MAX) })
    }

    /// Marks as used the tensors whose names start with `prefix`, when they play no part in the forward pass.
    pub fn ignore(&mut self, prefix: &str) {
        let matching = self.by_name.range(prefix..).take_while(|(name, _)| name.starts_with(prefix));
        matching.for_each(|(_, &id)| self.is_used[id] = true);
    }

    pub fn matrix(&mut self, name: &str, columns: usize, rows: usize) -> Result<WeightId> {
        self.fused(name, columns, [rows], 1).map(|[id]| id)
    }

    /// Splits a fused tensor, such as QKV, into its matrices. It has `runs[i]` rows of each matrix `i` in
    /// turn, and that pattern occurs `repeats` times.
    pub fn fused<const N: usize>(
        &mut self,
        name: &str,
        columns: usize,
        runs: [usize; N],
        repeats: usize,
    ) -> Result<[WeightId; N]> {
        let step = runs.iter().fold(0, |sum: usize, &run| sum.saturating_add(run));
        let mut first = 0;
        let tensor = self.take(name, [columns, step.saturating_mul(repeats), 1, 1])?;
        ensure_row_alignment(
            name,
            repeats == 1 || runs.iter().all(|run| run.is_multiple_of(LOAD_ROW_MULTIPLE)),
        )?;
        let scale = self.scale_of(name)?;
        Ok(runs.map(|run| {
            first += run;
            let weight = Weight { kind: tensor.kind, columns, rows: run * repeats, is_matrix: true };
            let id = self.add(tensor, weight, first - run, [run, step]);
            self.matrix_scales.extend(scale.map(|scale| (id, scale)));
            id
        }))
    }

    /// Like [`fused`](Self::fused), but with the biases if the file has them.
    pub fn fused_linear<const N: usize>(
        &mut self,
        name: &str,
        columns: usize,
        runs: [usize; N],
    ) -> Result<[Linear; N]> {
        let mut parts = self.fused(name, columns, runs, 1)?.map(Linear::from);
        let bias_name = name.replace(".weight", ".bias");
        if self.has(&bias_name) {
            let biases = self.fused_vectors(&bias_name, [runs.iter().sum(), 1, 1, 1], &runs)?;
            parts.iter_mut().zip(biases).for_each(|(part, bias)| part.bias = Some(bias));
        }
        Ok(parts)
    }

    /// A tensor of this shape as a matrix, whose columns are its first `column_axes` dimensions.
    pub fn reshaped(&mut self, name: &str, shape: [usize; 4], column_axes: usize) -> Result<WeightId> {
        let tensor = self.take(name, shape)?;
        let product =
            |sides: &[usize]| sides.iter().fold(1, |product: usize, &side| product.saturating_mul(side));
        let [columns, rows] = [&shape[..column_axes], &shape[column_axes..]].map(product);
        ensure!(
            columns.max(rows) <= MAX_DIMENSION,
            UnsupportedModel,
            "tensor {name} is too large: {shape:?}"
        );
        Ok(self.add(tensor, Weight { kind: tensor.kind, columns, rows, is_matrix: true }, 0, [rows; 2]))
    }

    /// The scalar factor that an NVFP4 file has beside a matrix.
    fn scale_of(&mut self, matrix: &str) -> Result<Option<WeightId>> {
        let stem = matrix.strip_suffix("weight").unwrap_or(matrix);
        // This one is for hardware that rounds the activations to four bits too.
        self.ignore(&format!("{stem}input_scale"));
        self.optional_vector(&format!("{stem}scale"), 1)
    }

    /// Splits a tensor of this shape into consecutive vectors, such as the biases of a fused QKV.
    pub fn fused_vectors(
        &mut self,
        name: &str,
        shape: [usize; 4],
        lengths: &[usize],
    ) -> Result<Vec<WeightId>> {
        let tensor @ &TensorInfo { kind, .. } = self.take(name, shape)?;
        let is_whole_blocks = lengths.iter().all(|length| length.is_multiple_of(kind.block().0));
        ensure!(is_whole_blocks, UnsupportedModel, "tensor {name} cannot be split as {}", kind.name());
        let mut offset = 0;
        let vector = |&columns: &usize| {
            let id = self.add(tensor, Weight { kind, columns, rows: 1, is_matrix: false }, 0, [1; 2]);
            self.sources[id].offset += offset;
            offset += kind.bytes(columns) as u64;
            id
        };
        Ok(lengths.iter().map(vector).collect())
    }

    /// The stacked matrices of MoE experts, as one matrix of `count × each` rows.
    pub fn stack(&mut self, name: &str, [columns, each, count]: [usize; 3]) -> Result<WeightId> {
        let tensor = self.take(name, [columns, each, count, 1])?;
        let rows = each * count;
        ensure_row_alignment(name, each.is_multiple_of(LOAD_ROW_MULTIPLE))?;
        Ok(self.add(tensor, Weight { kind: tensor.kind, columns, rows, is_matrix: true }, 0, [rows; 2]))
    }

    pub fn vector(&mut self, name: &str, length: usize) -> Result<WeightId> {
        self.flattened(name, length, 1)
    }

    pub fn optional_vector(&mut self, name: &str, length: usize) -> Result<Option<WeightId>> {
        self.has(name).then(|| self.vector(name, length)).transpose()
    }

    /// A small matrix, flattened to one vector.
    pub fn flattened(&mut self, name: &str, columns: usize, rows: usize) -> Result<WeightId> {
        let tensor = self.take(name, [columns, rows, 1, 1])?;
        let columns = columns.saturating_mul(rows);
        ensure!(columns <= MAX_DIMENSION, UnsupportedModel, "tensor {name} is too large: {:?}", tensor.shape);
        Ok(self.add(tensor, Weight { kind: tensor.kind, columns, rows: 1, is_matrix: false }, 0, [1; 2]))
    }

    fn take(
        &mut self,
        name: &str,
        expected @ [columns, rows, count, outer]: [usize; 4],
    ) -> Result<&'a TensorInfo> {
        let id = self.find(name)?;
        let tensor @ TensorInfo { shape, kind, .. } = &self.tensors[id];
        let matches = |(axis, &size): (usize, &usize)| shape.get(axis).copied().unwrap_or(1) == size as u64;
        ensure!(
            match self.is_miniature {
                true => columns.is_multiple_of(kind.block().0),
                false => expected.iter().enumerate().all(matches),
            },
            CorruptModel,
            "tensor {name} has the shape {shape:?}, but the metadata implies {:?}",
            &expected[..if outer > 1 { 4 } else { 2 + usize::from(count > 1) }]
        );
        let longest = columns.max(rows.saturating_mul(count));
        ensure!(longest <= MAX_DIMENSION, UnsupportedModel, "tensor {name} is too large: {shape:?}");
        self.is_used[id] = true;
        Ok(tensor)
    }

    fn add(
        &mut self,
        tensor: &TensorInfo,
        weight: Weight,
        first_row: usize,
        [run_rows, run_stride]: [usize; 2],
    ) -> WeightId {
        let offset = tensor.offset + first_row as u64 * weight.row_bytes() as u64;
        self.sources.push(WeightSource {
            tensor: tensor.name.clone(),
            shard: tensor.shard,
            offset,
            run_rows,
            run_stride,
        });
        self.weights.push(weight);
        self.weights.len() - 1
    }

    /// An unused tensor means that the model computes something the plan does not.
    pub fn finish(self) -> Result<(Vec<Weight>, Vec<WeightSource>)> {
        if let Some(unused) = self.is_used.iter().position(|is_used| !is_used) {
            let name = &self.tensors[unused].name;
            bail!(
                UnsupportedModel,
                "the model has a tensor that Minnow would not use, {name}, so it cannot run"
            );
        }
        Ok((self.weights, self.sources))
    }
}

fn ensure_row_alignment(name: &str, holds: bool) -> Result<()> {
    ensure!(
        holds,
        UnsupportedModel,
        "the parts of tensor {name} must have a multiple of {LOAD_ROW_MULTIPLE} rows"
    );
    Ok(())
}
