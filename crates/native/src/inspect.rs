//! The report behind `minnow inspect`: a model's metadata, tensors and memory needs, from its header alone.

use std::collections::BTreeMap;

use minnow_engine::{
    Result, ensure,
    gguf::{self, Header, TensorInfo},
    spec::ModelSpec,
};
use minnow_runtime::{Estimate, LoadOptions};
use serde_json::{Map, Value, json};

use crate::{open::ModelFiles, system::memory_bytes};

/// Longer arrays, such as the vocabulary, are reported as a type and a length.
const MAX_ARRAY_ITEMS: usize = 16;

/// A model that cannot run with these options is still described, with the reason under `unsupported`.
pub fn inspect(files: &ModelFiles, options: &LoadOptions) -> Result<Value> {
    let header = files.header()?;
    let mut report = json!({
        "architecture": header.metadata.string("general.architecture")?,
        "parameters": header.parameters(),
        "fileBytes": files.bytes(),
        "shards": files.paths.len(),
        "tensorTypes": tensor_types(&header),
    });
    match estimate(&header, options) {
        Ok(estimate) => {
            report["maxContextLength"] = estimate.max_context_length.into();
            report["contextLength"] = estimate.placement.context_length.into();
            report["cacheBytesPerToken"] = estimate.cache_bytes_per_token.into();
            report["memoryBytes"] = estimate.placement.memory_bytes.into();
        }
        Err(error) => report["unsupported"] = error.message.into(),
    }
    report["metadata"] =
        Value::Object(header.metadata.0.iter().map(|(key, value)| (key.clone(), to_json(value))).collect());
    let describe = |TensorInfo { name, shape, kind, shard, offset, bytes }: &TensorInfo| json!({ "name": name, "type": kind.name(), "shape": shape, "shard": shard, "offset": offset, "bytes": bytes });
    report["tensors"] = header.tensors.iter().map(describe).collect();
    Ok(report)
}

/// How many tensors and bytes each type has.
pub fn tensor_types(header: &Header) -> Map<String, Value> {
    let mut types = BTreeMap::<_, (u64, u64)>::new();
    for tensor in &header.tensors {
        let (count, bytes) = types.entry(tensor.kind.name()).or_default();
        *count += 1;
        *bytes += tensor.bytes;
    }
    types
        .into_iter()
        .map(|(name, (tensors, bytes))| (name.into(), json!({ "tensors": tensors, "bytes": bytes })))
        .collect()
}

/// What a load on this machine would do, if any GPU that the options ask for opens. Fails as that load would.
pub fn estimate(header: &Header, options: &LoadOptions) -> Result<Estimate> {
    let mut estimate = Estimate::new(header, options, memory_bytes(), true)?;
    estimate.problem.take().map_or(Ok(estimate), Err)
}

/// For the tools that run a model on text alone, which a speech model's decoder would turn into nonsense.
pub fn refuse_speech_model(files: &ModelFiles, spec: &ModelSpec) -> Result<()> {
    ensure!(
        spec.audio_encoder.is_none(),
        UnsupportedModel,
        "{} is a speech model, which this command does not take; `minnow transcribe` runs it, and `minnow convert \
         --type` quantises its checkpoint",
        files.name()
    );
    Ok(())
}

fn to_json(value: &gguf::Value) -> Value {
    match value {
        gguf::Value::Int(int, _) => i64::try_from(*int).map_or_else(|_| json!(*int as u64), Value::from),
        // Widened through its shortest decimal form, or 1e-5 would print as 9.999999747378752e-6.
        gguf::Value::Float(float, gguf::ValueType::F32) => {
            json!((*float as f32).to_string().parse::<f64>().ok())
        }
        gguf::Value::Float(float, _) => json!(float),
        gguf::Value::Bool(flag) => json!(flag),
        gguf::Value::String(text) => json!(text),
        gguf::Value::Array(array) if array.len() > MAX_ARRAY_ITEMS => {
            json!({ "type": format!("{:?}", array.kind()).to_lowercase(), "length": array.len() })
        }
        gguf::Value::Array(array) => array.values().map(|item| to_json(&item)).collect(),
    }
}
