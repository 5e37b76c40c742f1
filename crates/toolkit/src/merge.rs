//! Merges a LoRA adapter into a model's matrices: `W + scale × B · A`.

use std::path::Path;

use minnow_engine::{Result, ensure, format::TensorType, gguf::TensorInfo};
use minnow_native::{Progress, files::AtomicFile, open::ModelFiles, system::MappedFile};
use serde_json::{Value, json};

use crate::{
    common::{
        linalg::Workers,
        model_file::{EncodedWeight, ModelWriter, SourceModel, sha256},
    },
    quantize::Grids,
};

/// A changed matrix of a float model keeps its type. One of a quantized model becomes F16, since rounding it to its
/// old grid would undo most of the change. `kind` overrides both.
pub fn merge(
    (original, adapter): (&SourceModel, &ModelFiles),
    target: &Path,
    kind: Option<TensorType>,
    workers: &Workers,
    progress: Progress,
) -> Result<Value> {
    ensure!(adapter.paths.len() == 1, InvalidArgument, "{}: an adapter must be one file", adapter.name());
    let output = AtomicFile::create_from(target, original.files.paths.iter().chain(&adapter.paths))?;
    let mut spec = original.spec.clone();
    let maps = adapter.map()?;
    let grids = Grids::new();
    spec.add_lora(&original.header.tensors, &adapter.header()?, 1, 0)
        .map_err(|error| error.within(adapter.name()))?;
    let mut header = original.derived_header("merge");
    let mut notes = Vec::new();
    header.metadata.set("minnow.merge.adapter_sha256", &sha256(&maps)[..]);
    let is_changed = |name: &str| spec.lora_deltas.iter().any(|lora| original.name(lora.matrix) == name);
    for tensor in header.tensors.iter_mut().filter(|tensor| is_changed(&tensor.name)) {
        let new = kind.unwrap_or(if tensor.kind.format().is_some() { TensorType::F16 } else { tensor.kind });
        ensure!(
            new.format().is_none() || grids.grid(new).is_some(),
            InvalidArgument,
            "cannot write {}",
            new.name()
        );
        if new != tensor.kind && kind.is_none() && notes.is_empty() {
            notes.push("The changed matrices are now F16. `minnow quantize` makes them small again.");
        }
        let fits = tensor.shape[0].is_multiple_of(new.block().0 as u64);
        *tensor = TensorInfo::new(
            tensor.name.clone(),
            tensor.shape.clone(),
            if fits { new } else { TensorType::F16 },
        )?;
    }
    let mut writer = ModelWriter::start(output, header)?;
    writer.copy_unchanged(original)?;
    let shards: Vec<_> = maps.iter().map(MappedFile::bytes).collect();
    for (done, lora) in (0..).zip(&spec.lora_deltas) {
        progress("Merging", done, spec.lora_deltas.len() as u64);
        let [lora_a, lora_b] = [lora.lora_a, lora.lora_b].map(|id| {
            let weight = spec.weights[id];
            EncodedWeight { kind: weight.kind, bytes: spec.sources[id].read(&weight, &shards) }
                .decode(weight.columns, 0..weight.rows)
        });
        let mut matrix = original.matrix(lora.matrix);
        let name = original.name(lora.matrix);
        workers.add_product(matrix.view_mut(), lora.scale, lora_b.view(), lora_a.view());
        let kind = writer.spec.weights[lora.matrix].kind;
        let bytes = grids.encode(kind, &matrix, workers).map_err(|error| error.within(name))?;
        writer.write_weight(lora.matrix, &EncodedWeight { kind, bytes: bytes.into() })?;
        original.release();
    }
    writer.finish()?;
    Ok(json!({ "matrices": spec.lora_deltas.len(), "notes": notes }))
}
