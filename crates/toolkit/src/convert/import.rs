//! Chooses types for the matrices that a checkpoint has already quantised, and records what they lose.

use std::collections::BTreeMap;

use minnow_engine::{
    Result,
    format::{PART, TensorType},
    gguf::{Header, TensorInfo},
};
use serde_json::{Value, json};

use super::{
    checkpoint::Tensor,
    config::Config,
    packed::{Fit, Scheme},
    tensors::Place,
};
use crate::{Progress, quantize::commonest_file_type};

/// `wanted` is the type that the user has asked for.
pub fn plan(
    (scheme, wanted): (Scheme, Option<TensorType>),
    config: &Config,
    sources: &BTreeMap<Place, Vec<Tensor>>,
    header: &mut Header,
    progress: Progress,
) -> Result<()> {
    let (mut total, mut matrices, mut exact) = (Fit::default(), 0u32, 0u32);
    for (done, ((place, stack), info)) in (0..).zip(sources.iter().zip(&mut header.tensors)) {
        progress("Unpacking", done, sources.len() as u64);
        if !stack[0].is_packed {
            continue;
        }
        if wanted.is_none() && info.kind == TensorType::F16 && info.shape[0].is_multiple_of(PART as u64) {
            let kind = place.exact_type(config, stack, info)?.unwrap_or(TensorType::Q8_0);
            *info = TensorInfo::new(info.name.clone(), info.shape.clone(), kind)?;
        }
        let fit = place.fit(config, stack, info).map_err(|error| error.within(&info.name))?;
        total = Fit { error: total.error + fit.error, energy: total.energy + fit.energy };
        (matrices, exact) = (matrices + 1, exact + u32::from(fit.error == 0.0));
    }
    if wanted.is_none() {
        header.metadata.set("general.file_type", commonest_file_type(&header.tensors));
    }
    let metadata = &mut header.metadata;
    metadata.set("minnow.import.version", 1);
    metadata.set("minnow.import.format", scheme.name());
    metadata.set("minnow.import.matrices", matrices);
    metadata.set("minnow.import.exact_matrices", exact);
    metadata.set("minnow.import.added_error", (total.error / (total.energy + 1e-300)).sqrt() as f32);
    Ok(())
}

/// None unless the file was made from a quantised checkpoint.
pub fn import_summary(Header { metadata, .. }: &Header) -> Option<Value> {
    Some(json!({
        "format": metadata.string("minnow.import.format").ok()??,
        "matrices": metadata.int("minnow.import.matrices").ok()??,
        "exactMatrices": metadata.int("minnow.import.exact_matrices").ok()??,
        "addedError": metadata.float("minnow.import.added_error").ok()??,
    }))
}
