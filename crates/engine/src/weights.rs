//! The tensors of a model, as an architecture claims them.

use alloc::{collections::BTreeMap, vec::Vec};

use crate::{Result, bail, ensure, error, format::TensorType, gguf::TensorInfo};

/// An index into [`Header::tensors`](crate::gguf::Header::tensors), and into [`Plan::weights`](crate::plan::Plan).
pub type WeightId = usize;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Weight {
    pub kind: TensorType,
    pub columns: usize,
    pub rows: usize,
    /// Matrices stay in their stored type. Vectors are small, so back ends widen them to f32.
    pub is_matrix: bool,
}

impl Weight {
    pub fn row_bytes(&self) -> usize {
        self.kind.bytes(self.columns)
    }

    pub fn bytes(&self) -> u64 {
        self.row_bytes() as u64 * self.rows as u64
    }

    /// Widens a vector to f32.
    pub fn decode_vector(&self, bytes: &[u8], out: &mut [f32]) -> Result<()> {
        self.kind.decode(bytes, &mut out[..self.columns]);
        ensure_finite(out.iter().all(|value| value.is_finite()))
    }
}

/// The error for a tensor that a back end found not to be finite.
pub fn ensure_finite(is_finite: bool) -> Result<()> {
    ensure!(is_finite, CorruptModel, "it holds values that are not finite; download the file again");
    Ok(())
}

/// Far above any real model's width or vocabulary, and low enough that a row's size fits 32 bits.
pub const MAX_SIDE: usize = 1 << 22;

/// Hands out tensors by name and shape, and notices any that nothing asked for.
pub struct Claims<'a> {
    tensors: &'a [TensorInfo],
    by_name: BTreeMap<&'a str, WeightId>,
    claimed: Vec<Option<Weight>>,
}

impl<'a> Claims<'a> {
    pub fn new(tensors: &'a [TensorInfo]) -> Result<Self> {
        let mut by_name = BTreeMap::new();
        for (id, TensorInfo { name, .. }) in tensors.iter().enumerate() {
            ensure!(by_name.insert(&name[..], id).is_none(), CorruptModel, "tensor {name} appears twice");
        }
        Ok(Self { tensors, by_name, claimed: alloc::vec![None; tensors.len()] })
    }

    pub fn has(&self, name: &str) -> bool {
        self.by_name.contains_key(name)
    }

    fn find(&self, name: &str) -> Result<WeightId> {
        self.by_name.get(name).copied().ok_or_else(|| error!(CorruptModel, "tensor {name} is missing"))
    }

    pub fn rows(&self, name: &str) -> Result<usize> {
        let rows = self.tensors[self.find(name)?].shape.get(1).copied().unwrap_or(1);
        Ok(usize::try_from(rows).unwrap_or(usize::MAX))
    }

    pub fn matrix(&mut self, name: &str, columns: usize, rows: usize) -> Result<WeightId> {
        self.claim(name, columns, rows, true)
    }

    pub fn vector(&mut self, name: &str, length: usize) -> Result<WeightId> {
        self.claim(name, length, 1, false)
    }

    fn claim(&mut self, name: &str, columns: usize, rows: usize, is_matrix: bool) -> Result<WeightId> {
        let id = self.find(name)?;
        let TensorInfo { shape, kind, .. } = &self.tensors[id];
        let expected = [columns as u64, rows as u64, 1, 1];
        ensure!(
            expected.iter().enumerate().all(|(axis, size)| shape.get(axis).unwrap_or(&1) == size),
            CorruptModel,
            "tensor {name} has the shape {shape:?}, but the metadata implies [{columns}, {rows}]"
        );
        ensure!(columns.max(rows) <= MAX_SIDE, UnsupportedModel, "tensor {name} is too large: {shape:?}");
        self.claimed[id] = Some(Weight { kind: *kind, columns, rows, is_matrix });
        Ok(id)
    }

    /// An unused tensor means that the model computes something the plan does not.
    pub fn finish(self) -> Result<Vec<Weight>> {
        if let Some(unused) = self.claimed.iter().position(Option::is_none) {
            let name = &self.tensors[unused].name;
            bail!(
                UnsupportedModel,
                "the model has a tensor that Minnow would not use, {name}, so it cannot run"
            );
        }
        Ok(self.claimed.into_iter().flatten().collect())
    }
}
