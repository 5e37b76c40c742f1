//! Reads the weights in a safetensors file.

use minnow_engine::{Result, bail, ensure, error, format::TensorType, gguf::MAX_TENSORS};
use safetensors::{Dtype, SafeTensors};

/// A tensor takes about 100 bytes of the header, and real files have a few thousand tensors.
const MAX_HEADER_BYTES: u64 = 16 << 20;

pub struct Tensor<'a> {
    pub kind: TensorType,
    /// In GGUF's order: the length of a row comes first.
    pub shape: Vec<u64>,
    pub bytes: &'a [u8],
}

/// A tensor of any type, with its shape as the file gives it. It has at least one dimension and one value.
pub struct RawTensor<'a> {
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    pub bytes: &'a [u8],
}

impl<'a> RawTensor<'a> {
    pub fn float_type(&self) -> Option<TensorType> {
        match self.dtype {
            Dtype::F32 => Some(TensorType::F32),
            Dtype::F16 => Some(TensorType::F16),
            Dtype::BF16 => Some(TensorType::BF16),
            _ => None,
        }
    }

    /// None for the `position_ids` buffer that BERT checkpoints save, which is not a weight.
    pub fn weights(self, name: &str) -> Result<Option<Tensor<'a>>> {
        match self.float_type() {
            Some(kind) => {
                let shape = self.shape.iter().rev().map(|&size| size as u64).collect();
                Ok(Some(Tensor { kind, shape, bytes: self.bytes }))
            }
            None if self.dtype == Dtype::I64 && name.ends_with("position_ids") => Ok(None),
            None => bail!(
                UnsupportedModel,
                "tensor {name} is {:?}, and config.json does not say how it was quantised",
                self.dtype
            ),
        }
    }
}

/// Reads a file whose tensors are all floats.
pub fn read(file: &[u8]) -> Result<Vec<(String, Tensor<'_>)>> {
    let plain = |(name, raw): (String, _)| Ok(RawTensor::weights(raw, &name)?.map(|tensor| (name, tensor)));
    read_raw(file)?.into_iter().map(plain).filter_map(Result::transpose).collect()
}

pub fn read_raw(file: &[u8]) -> Result<Vec<(String, RawTensor<'_>)>> {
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
        ensure!(!view.data().is_empty(), CorruptModel, "tensor {name} is empty");
        let shape = if view.shape().is_empty() { &[1] } else { view.shape() };
        tensors.push((name, RawTensor { dtype: view.dtype(), shape: shape.into(), bytes: view.data() }));
    }
    Ok(tensors)
}
