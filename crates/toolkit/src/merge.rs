//! Folds an adapter into a model's matrices.

use std::path::Path;

use minnow_engine::{Result, ensure, format::TensorType, gguf::TensorInfo};
use serde_json::{Value, json};

use crate::{
    Progress,
    files::Output,
    math::Workers,
    open::ModelFiles,
    original::{Original, Rewrite, Stored, sha256},
    quantize::Grids,
    system::MappedFile,
};

/// A changed matrix of a float model keeps its type. One of a quantised model becomes F16, since rounding it to
/// its old grid would undo most of the change; `kind` overrides both.
pub fn merge(
    (original, adapter): (&Original, &ModelFiles),
    target: &Path,
    kind: Option<TensorType>,
    workers: &Workers,
    progress: Progress,
) -> Result<Value> {
    ensure!(adapter.paths.len() == 1, InvalidArgument, "{}: an adapter must be one file", adapter.name());
    let output = Output::create_from(target, original.files.paths.iter().chain(&adapter.paths))?;
    let (mut spec, maps, grids) = (original.spec.clone(), adapter.map()?, Grids::new());
    spec.adapt(&original.header.tensors, &adapter.header()?, 1, 0)
        .map_err(|error| error.within(adapter.name()))?;
    let (mut header, mut notes) = (original.derived_header("merge"), Vec::new());
    header.metadata.set("minnow.merge.adapter_sha256", &sha256(&maps)[..]);
    let is_changed = |name: &str| spec.adaptations.iter().any(|change| original.name(change.matrix) == name);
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
    let mut rewrite = Rewrite::start(output, header)?;
    rewrite.copy_alike(original)?;
    let shards: Vec<_> = maps.iter().map(MappedFile::bytes).collect();
    for (done, change) in (0..).zip(&spec.adaptations) {
        progress("Merging", done, spec.adaptations.len() as u64);
        let [down, up] = [change.down, change.up].map(|id| {
            let weight = spec.weights[id];
            Stored { kind: weight.kind, bytes: spec.sources[id].read(&weight, &shards) }
                .decode(weight.columns, 0..weight.rows)
        });
        let (mut matrix, name) = (original.matrix(change.matrix), original.name(change.matrix));
        workers.add_product(matrix.view_mut(), change.scale, up.view(), down.view());
        let kind = rewrite.spec.weights[change.matrix].kind;
        let bytes = grids.encode(kind, &matrix, workers).map_err(|error| error.within(name))?;
        rewrite.put(change.matrix, &Stored { kind, bytes: bytes.into() })?;
        original.release();
    }
    rewrite.finish()?;
    Ok(json!({ "matrices": spec.adaptations.len(), "notes": notes }))
}
