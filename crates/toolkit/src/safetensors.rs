//! Reads the weights in a safetensors file.

use minnow_engine::{Result, bail, ensure, error, format::TensorType, gguf::MAX_TENSORS};
use safetensors::{Dtype, SafeTensors};

/// A tensor takes about 100 bytes of it, and real files have a few thousand.
const MAX_HEADER_BYTES: u64 = 16 << 20;

pub struct Tensor<'a> {
    pub kind: TensorType,
    /// In GGUF's order: the length of a row comes first.
    pub shape: Vec<u64>,
    pub bytes: &'a [u8],
}

/// Every tensor has at least one dimension and one value.
pub fn read(file: &[u8]) -> Result<Vec<(String, Tensor<'_>)>> {
    let header_bytes = file.first_chunk().map_or(0, |&bytes| u64::from_le_bytes(bytes));
    ensure!(
        header_bytes <= MAX_HEADER_BYTES,
        CorruptModel,
        "a safetensors file is damaged: it claims a header of {header_bytes} bytes, and the limit is 16 MiB"
    );
    let contents = SafeTensors::deserialize(file)
        .map_err(|cause| error!(CorruptModel, "a safetensors file is truncated or damaged: {cause}"))?;
    ensure!(
        contents.len() as u64 <= MAX_TENSORS,
        UnsupportedModel,
        "a safetensors file has {} tensors, and the limit is {MAX_TENSORS}",
        contents.len()
    );
    let mut tensors = Vec::new();
    for (name, view) in contents.tensors() {
        let kind = match view.dtype() {
            Dtype::F32 => TensorType::F32,
            Dtype::F16 => TensorType::F16,
            Dtype::BF16 => TensorType::BF16,
            // BERT checkpoints save this count from 0, which is no weight.
            Dtype::I64 if name.ends_with("position_ids") => continue,
            other => {
                bail!(
                    UnsupportedModel,
                    "tensor {name} is {other:?}; convert a checkpoint that is not quantised"
                )
            }
        };
        ensure!(!view.data().is_empty(), CorruptModel, "tensor {name} is empty");
        let shape = if view.shape().is_empty() { &[1] } else { view.shape() };
        let shape = shape.iter().rev().map(|&size| size as u64).collect();
        tensors.push((name, Tensor { kind, shape, bytes: view.data() }));
    }
    Ok(tensors)
}
