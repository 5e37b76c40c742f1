//! bitsandbytes' NF4 and FP4, from QLoRA (Dettmers et al., 2023): a weight is one of 16 levels, times its block's
//! absmax. Blocks run over the flattened matrix, `[rows × columns]`, with two codes in a byte.

use minnow_engine::{Result, error, weights::MAX_DIMENSION};
use safetensors::Dtype;
use serde_json::Value;

use super::RemainingTensors;
use crate::convert::checkpoint::{Row, Tensor};

pub fn read<'a>(remaining: &mut RemainingTensors<'a>, module: &str) -> Result<Tensor<'a>> {
    let state = match remaining.optional(module, "weight.quant_state.bitsandbytes__fp4") {
        Some(state) => state,
        None => remaining.take(module, "weight.quant_state.bitsandbytes__nf4")?,
    };
    let settings: Value = serde_json::from_slice(state.raw.bytes).unwrap_or_default();
    let damaged = || error!(CorruptModel, "tensor {} is damaged", state.name);
    let size = |value: &Value| {
        value
            .as_u64()
            .map(|size| size as usize)
            .filter(|size| (1..=MAX_DIMENSION).contains(size))
            .ok_or_else(damaged)
    };
    let rows = size(&settings["shape"][0])?;
    let columns = size(&settings["shape"][1])?;
    let block = size(&settings["blocksize"])?;
    let codes = remaining.take(module, "weight")?;
    let levels = remaining.take(module, "weight.quant_map")?;
    let absmax = remaining.take(module, "weight.absmax")?;
    codes.require(codes.raw.bytes.len() == (rows * columns).div_ceil(2))?;

    // With double quantization, the absmax values are themselves quantized in blocks.
    let scales = match remaining.optional(module, "weight.nested_absmax") {
        None => absmax.floats()?,
        Some(outer) => {
            let table = remaining.take(module, "weight.nested_quant_map")?.floats()?;
            let run = size(&settings["nested_blocksize"])?;
            let outer = outer.floats()?;
            let offset = settings["nested_offset"].as_f64().ok_or_else(damaged)? as f32;
            let scale = |(at, &code): (usize, &u8)| {
                Some(table.get(usize::from(code))? * outer.get(at / run)? + offset)
            };
            let scales: Option<_> = absmax.raw.bytes.iter().enumerate().map(scale).collect();
            scales.filter(|_| absmax.raw.dtype == Dtype::U8).ok_or_else(|| absmax.shape_error())?
        }
    };
    absmax.require(scales.len() == (rows * columns).div_ceil(block))?;
    let levels: [f32; 16] = levels.floats()?.try_into().map_err(|_| levels.shape_error())?;
    let codes = codes.raw.bytes;
    Ok(Tensor::quantized([rows, columns], move |row, out: &mut Row| {
        for (at, value) in (row * columns..).zip(&mut out.values) {
            // The high nibble comes first.
            *value = levels[usize::from(codes[at / 2] >> (4 - at % 2 * 4) & 15)] * scales[at / block];
        }
    }))
}
