//! Chooses GGUF types for the matrices of a checkpoint that is already quantized (GPTQ, AWQ and so on), losslessly
//! where it can, and records the error that the conversion adds.

use std::collections::BTreeMap;

use minnow_engine::{
    Result,
    format::{SUB_BLOCK, TensorType},
    gguf::{Header, TensorInfo},
};
use minnow_native::Progress;
use serde_json::{Value, json};

use super::{
    checkpoint::Tensor,
    config::Config,
    quantized::{QuantScheme, RoundTripError},
    tensors::TensorKey,
};
use crate::common::quant_types::mix::dominant_file_type;

/// `wanted` is the type that the user has asked for.
pub fn choose_types(
    (scheme, wanted): (QuantScheme, Option<TensorType>),
    config: &Config,
    sources: &BTreeMap<TensorKey, Vec<Tensor>>,
    header: &mut Header,
    progress: Progress,
) -> Result<()> {
    let mut total = RoundTripError::default();
    let mut matrices = 0u32;
    let mut exact = 0u32;
    for (done, ((key, stack), info)) in (0..).zip(sources.iter().zip(&mut header.tensors)) {
        progress("Unpacking", done, sources.len() as u64);
        if !stack[0].is_quantized {
            continue;
        }
        if wanted.is_none() && info.kind == TensorType::F16 && info.shape[0].is_multiple_of(SUB_BLOCK as u64)
        {
            let kind = key.lossless_type(config, stack, info)?.unwrap_or(TensorType::Q8_0);
            *info = TensorInfo::new(info.name.clone(), info.shape.clone(), kind)?;
        }
        let round_trip =
            key.round_trip_error(config, stack, info).map_err(|error| error.within(&info.name))?;
        total = RoundTripError {
            error: total.error + round_trip.error,
            magnitude: total.magnitude + round_trip.magnitude,
        };
        matrices += 1;
        exact += u32::from(round_trip.error == 0.0);
    }
    if wanted.is_none() {
        header.metadata.set("general.file_type", dominant_file_type(&header.tensors));
    }
    let metadata = &mut header.metadata;
    metadata.set("minnow.import.version", 1);
    metadata.set("minnow.import.format", scheme.name());
    metadata.set("minnow.import.matrices", matrices);
    metadata.set("minnow.import.exact_matrices", exact);
    metadata.set("minnow.import.added_error", (total.error / (total.magnitude + 1e-300)).sqrt() as f32);
    Ok(())
}

/// None unless the file was made from a quantized checkpoint.
pub fn import_summary(Header { metadata, .. }: &Header) -> Option<Value> {
    Some(json!({
        "format": metadata.string("minnow.import.format").ok()??,
        "matrices": metadata.int("minnow.import.matrices").ok()??,
        "exactMatrices": metadata.int("minnow.import.exact_matrices").ok()??,
        "addedError": metadata.float("minnow.import.added_error").ok()??,
    }))
}
