//! bitsandbytes' NF4 and FP4: a weight is one of sixteen levels, times its block's largest value.

use minnow_engine::{Result, error, weights::MAX_SIDE};
use safetensors::Dtype;
use serde_json::Value;

use super::Parts;
use crate::convert::checkpoint::{Row, Tensor};

pub fn read<'a>(parts: &mut Parts<'a>, module: &str) -> Result<Tensor<'a>> {
    let state = match parts.optional(module, "weight.quant_state.bitsandbytes__fp4") {
        Some(state) => state,
        None => parts.take(module, "weight.quant_state.bitsandbytes__nf4")?,
    };
    let settings: Value = serde_json::from_slice(state.raw.bytes).unwrap_or_default();
    let damaged = || error!(CorruptModel, "tensor {} is damaged", state.name);
    let size = |value: &Value| {
        value
            .as_u64()
            .map(|size| size as usize)
            .filter(|size| (1..=MAX_SIDE).contains(size))
            .ok_or_else(damaged)
    };
    let (rows, columns) = (size(&settings["shape"][0])?, size(&settings["shape"][1])?);
    let block = size(&settings["blocksize"])?;
    let [codes, levels, maxima] =
        ["weight", "weight.quant_map", "weight.absmax"].map(|ending| parts.take(module, ending));
    let (codes, levels, maxima) = (codes?, levels?, maxima?);
    codes.require(codes.raw.bytes.len() == (rows * columns).div_ceil(2))?;

    // With double quantisation, the blocks' largest values are themselves coded in blocks.
    let scales = match parts.optional(module, "weight.nested_absmax") {
        None => maxima.floats()?,
        Some(outer) => {
            let table = parts.take(module, "weight.nested_quant_map")?.floats()?;
            let (run, outer) = (size(&settings["nested_blocksize"])?, outer.floats()?);
            let offset = settings["nested_offset"].as_f64().ok_or_else(damaged)? as f32;
            let scale = |(at, &code): (usize, &u8)| {
                Some(table.get(usize::from(code))? * outer.get(at / run)? + offset)
            };
            let scales: Option<_> = maxima.raw.bytes.iter().enumerate().map(scale).collect();
            scales.filter(|_| maxima.raw.dtype == Dtype::U8).ok_or_else(|| maxima.misfit())?
        }
    };
    maxima.require(scales.len() == (rows * columns).div_ceil(block))?;
    let levels: [f32; 16] = levels.floats()?.try_into().map_err(|_| levels.misfit())?;
    let codes = codes.raw.bytes;
    Ok(Tensor::packed([rows, columns], move |row, out: &mut Row| {
        for (at, value) in (row * columns..).zip(&mut out.values) {
            // The high half of a byte comes first.
            *value = levels[usize::from(codes[at / 2] >> (4 - at % 2 * 4) & 15)] * scales[at / block];
        }
    }))
}
