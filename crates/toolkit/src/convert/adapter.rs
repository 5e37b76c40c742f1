//! Writes a LoRA adapter from `peft` as GGUF, in llama.cpp's layout.

use minnow_engine::{
    Result, ensure, error,
    format::TensorType,
    gguf::{Header, Metadata, TensorInfo, write_header},
};
use minnow_native::{Progress, files::AtomicFile};
use serde_json::Value;

use super::{
    checkpoint::{self, Checkpoint},
    config::Config,
    tensors::{LoraMatrix, parse_name},
};

/// PEFT options that change what an adapter computes, or add weights of another kind.
const UNSUPPORTED_OPTIONS: [&str; 8] = [
    "use_dora",
    "lora_bias",
    "fan_in_fan_out",
    "rank_pattern",
    "alpha_pattern",
    "modules_to_save",
    "layer_replication",
    "alora_invocation_tokens",
];

fn is_set(value: &Value) -> bool {
    match value {
        Value::Null | Value::Bool(false) => false,
        Value::Array(items) => !items.is_empty(),
        Value::Object(fields) => !fields.is_empty(),
        _ => true,
    }
}

/// The base model's configuration says how GGUF orders a matrix's rows. Its weights are not needed.
fn base_config(settings: &Value, base: Option<&str>, progress: Progress) -> Result<Config> {
    let named = settings["base_model_name_or_path"].as_str().filter(|name| !name.is_empty());
    let named = named
        .map(|name| if std::path::Path::new(name).is_dir() { name.into() } else { format!("hf:{name}") });
    let base = base
        .map(String::from)
        .or(named)
        .ok_or_else(|| error!(InvalidArgument, "the adapter names no base model; give --base"))?;
    let json = Checkpoint::open(&base).and_then(|base| base.required_json("config.json", progress));
    Config::read(&json.map_err(|error| error.within("the base model, which --base can name"))?)
}

/// `settings` are those of `adapter_config.json`.
pub fn convert(
    (source, settings): (&Checkpoint, &Value),
    base: Option<&str>,
    kind: TensorType,
    mut output: AtomicFile,
    progress: Progress,
) -> Result<Header> {
    ensure!(settings["peft_type"] == "LORA", UnsupportedModel, "only LoRA adapters can be converted");
    if let Some(key) = UNSUPPORTED_OPTIONS.iter().find(|key| is_set(&settings[key])) {
        return Err(error!(UnsupportedModel, "an adapter with {key} cannot be converted"));
    }
    let positive = |key: &str| {
        settings[key]
            .as_f64()
            .filter(|&x| x > 0.0)
            .ok_or_else(|| error!(CorruptModel, "adapter_config.json needs a positive {key}"))
    };
    let config = base_config(settings, base, progress)?;
    let rank = positive("r")?;
    // GGUF's scale is always alpha / rank, and rsLoRA's is alpha / √rank.
    let alpha = positive("lora_alpha")? * if settings["use_rslora"] == true { rank.sqrt() } else { 1.0 };
    let mut metadata = Metadata::default();
    metadata.set("general.architecture", config.architecture.name);
    metadata.set("general.type", "adapter");
    metadata.set("general.name", source.name.as_str());
    metadata.set("adapter.type", "lora");
    metadata.set("adapter.lora.alpha", alpha as f32);

    let files = [source.file("adapter_model.safetensors", progress)?];
    let mut lora_tensors = Vec::new();
    for (name, tensor) in checkpoint::tensors(&files, None)? {
        let stem = name.strip_prefix("base_model.model.").unwrap_or(&name);
        let endings =
            [(".lora_A.weight", LoraMatrix::A, "lora_a"), (".lora_B.weight", LoraMatrix::B, "lora_b")];
        let found = endings.into_iter().find_map(|(ending, lora_matrix, suffix)| {
            let (tensor_key, _) =
                parse_name(&config, stem.strip_suffix(ending)?).filter(|_| !stem.contains(".experts."))?;
            Some((tensor_key, lora_matrix, suffix))
        });
        let (tensor_key, lora_matrix, suffix) = found
            .ok_or_else(|| error!(UnsupportedModel, "the adapter's tensor {name} cannot be converted"))?;
        let shape = tensor.shape.clone();
        ensure!(
            shape.len() == 2
                && shape[usize::from(lora_matrix == LoraMatrix::A)] as f64 == rank
                && tensor_key.fits(&config, lora_matrix, &shape)?,
            CorruptModel,
            "tensor {name} has the shape {shape:?}, which does not suit its rank and the base model"
        );
        let kind = if shape[0].is_multiple_of(kind.block().0 as u64) { kind } else { TensorType::F16 };
        lora_tensors.push((
            TensorInfo::new(format!("{}.{suffix}", tensor_key.name()), shape, kind)?,
            tensor_key,
            lora_matrix,
            tensor,
        ));
    }
    lora_tensors.sort_by(|a, b| a.0.name.cmp(&b.0.name));
    let mut header =
        Header { metadata, tensors: lora_tensors.iter().map(|(info, ..)| info.clone()).collect() };
    output.write(&write_header(&mut header))?;
    for (info, tensor_key, lora_matrix, tensor) in lora_tensors {
        tensor_key
            .write(&config, (&[tensor], Some(lora_matrix)), &info, &mut output)
            .map_err(|error| error.within(&info.name))?;
    }
    output.finish().map(|()| header)
}
