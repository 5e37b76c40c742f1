//! The report behind `minnow inspect`: a model's metadata, tensors and memory needs, from its GGUF header alone.

use std::collections::BTreeMap;

use minnow_engine::{
    Result, arch,
    gguf::{self, Header, TensorInfo},
    plan::Plan,
    tokenizer::Tokenizer,
};
use minnow_runtime::{LoadOptions, MemoryPlan};
use serde_json::{Map, Value, json};

use crate::open::ModelFiles;

/// Longer arrays, such as the vocabulary, are reported as a type and a length.
const MAX_ARRAY_ITEMS: usize = 16;

/// A model that cannot run is still described, with the reason under `unsupported`.
pub fn inspect(files: &ModelFiles) -> Result<Value> {
    let header = files.header()?;
    let mut report = json!({
        "architecture": header.metadata.string("general.architecture")?,
        "parameters": header.parameters(),
        "fileBytes": files.bytes(),
        "shards": files.paths.len(),
        "tensorTypes": tensor_types(&header),
    });
    match memory_plan(&header) {
        Ok((memory, kv_bytes_per_token, trained_context)) => {
            report["maxContextLength"] = trained_context.into();
            report["contextLength"] = memory.context_length.into();
            report["cacheBytesPerToken"] = kv_bytes_per_token.into();
            report["memoryBytes"] = memory.bytes.into();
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

/// The memory plan under default options, the KV cache bytes per token, and the trained context length. Fails for a
/// model that Minnow cannot run.
pub fn memory_plan(header: &Header) -> Result<(MemoryPlan, u64, usize)> {
    let spec = arch::describe(header)?;
    Tokenizer::new(&header.metadata)?;
    let plan = Plan::new(&spec);
    Ok((
        MemoryPlan::new(&plan, spec.context_length, &LoadOptions::default())?,
        plan.cache_bytes_per_token(false),
        spec.context_length,
    ))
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
