//! Converts a Hugging Face checkpoint (safetensors) or a PEFT LoRA adapter to one GGUF file, as llama.cpp's
//! `convert_hf_to_gguf.py` and `convert_lora_to_gguf.py` do. Tensors stream through a row at a time.

mod adapter;
mod checkpoint;
mod config;
mod encoders;
mod families;
mod generation;
mod heads;
mod import;
mod projector;
mod quantized;
mod rope;
pub mod safetensors;
mod tensors;
mod tokenizer;
mod whisper;

use std::path::Path;

use minnow_engine::{
    Result,
    arch::{self, TensorRole},
    bail, ensure, error,
    format::TensorType,
    gguf::{Header, Metadata, write_header},
    tokenizer::Tokenizer,
};
use minnow_native::{Progress, files::AtomicFile};
use serde_json::Value;

use self::{checkpoint::Checkpoint, config::Config, heads::Head, quantized::QuantScheme, tensors::TensorKey};
pub use self::{import::import_summary, projector::ProjectorConversion};
use crate::{common::overwrite::FileKind, convert::safetensors::Tensor};

/// The types that can be written, each with its `general.file_type`.
const FILE_TYPES: [(TensorType, u32); 5] = [
    (TensorType::F16, 1),
    (TensorType::Q8_0, 7),
    (TensorType::Q4_0, 2),
    (TensorType::BF16, 32),
    (TensorType::F32, 0),
];

fn file_type(kind: TensorType) -> Result<u32> {
    let Some(&(_, file_type)) = FILE_TYPES.iter().find(|known| known.0 == kind) else {
        let names = FILE_TYPES.map(|known| known.0.name()).join(", ");
        bail!(InvalidArgument, "cannot convert to {}; the choices are {names}", kind.name());
    };
    Ok(file_type)
}

fn describe_file(checkpoint: &Checkpoint, kind: TensorType, metadata: &mut Metadata) -> Result<()> {
    metadata.set("general.name", checkpoint.name.as_str());
    metadata.set("general.file_type", file_type(kind)?);
    metadata.set("general.quantization_version", 2);
    Ok(())
}

/// Whether `source` converts to a model or to an adapter.
pub fn output_kind(source: &str, progress: Progress) -> Result<FileKind> {
    let is_model = Checkpoint::open(source)?.json("adapter_config.json", progress)?.is_null();
    Ok(if is_model { FileKind::Model } else { FileKind::Adapter })
}

/// `source` is a folder or an `hf:` name. Returns the header that was written.
pub fn convert(source: &str, target: &Path, kind: TensorType, progress: Progress) -> Result<Header> {
    convert_with_base(source, None, target, kind, progress)
}

/// `base` is an adapter's base model, in place of the one that it names. With no `kind`, floats become F16, and a
/// quantized matrix takes the smallest type that holds it.
pub fn convert_with_base(
    source: &str,
    base: Option<&str>,
    target: &Path,
    kind: impl Into<Option<TensorType>>,
    progress: Progress,
) -> Result<Header> {
    let wanted = kind.into();
    let kind = wanted.unwrap_or(TensorType::F16);
    file_type(kind)?;
    // Whatever can fail without the weights does so before they are downloaded.
    let mut output = AtomicFile::create(target)?;
    let checkpoint = Checkpoint::open(source)?;
    let settings = checkpoint.json("adapter_config.json", progress)?;
    if !settings.is_null() {
        return adapter::convert((&checkpoint, &settings), base, kind, output, progress);
    }
    ensure!(
        base.is_none(),
        InvalidArgument,
        "only an adapter has a base, and {source} has no adapter_config.json"
    );
    let json = checkpoint.required_json("config.json", progress)?;
    if json["model_type"] == "whisper" {
        return whisper::convert(&checkpoint, &json, kind, output, progress);
    }
    let mut config = Config::read(&json)?;
    let scheme = match &config.json["quantization_config"] {
        Value::Null => QuantScheme::read(&checkpoint.json("quantize_config.json", progress)?)?,
        settings => QuantScheme::read(settings)?,
    };
    let head = Head::read(&checkpoint, &mut config, progress)?;
    let mut metadata = config.metadata.clone();
    describe_file(&checkpoint, kind, &mut metadata)?;
    tokenizer::describe(&checkpoint, &config.json, config.dimensions.vocab_size, &mut metadata, progress)?;
    generation::describe(&checkpoint.json("generation_config.json", progress)?, &mut metadata);
    Tokenizer::new(&metadata)?;
    let label_tokens = head.label_tokens(&metadata)?;

    let files = checkpoint.weight_files(progress)?;
    let mut dense_files = Vec::new();
    if let Head::Embedding(modules) = &head {
        for (role, name) in modules {
            dense_files.push((*role, checkpoint.file(name, progress)?));
        }
    }
    let to_bytes = |values: &[f32]| values.iter().flat_map(|value| value.to_le_bytes()).collect::<Vec<_>>();
    let derived_tensors: Vec<_> =
        config.derived_tensors.iter().map(|(role, values)| (*role, to_bytes(values))).collect();
    let mut sources = tensors::arrange(&config, &head, checkpoint::tensors(&files, scheme)?)?;
    tensors::add_label_rows(&mut sources, &label_tokens)?;
    for (role, file) in &dense_files {
        let weights = safetensors::read(file.bytes())?.into_iter().find(|(name, _)| name == "linear.weight");
        let (_, tensor) =
            weights.ok_or_else(|| error!(CorruptModel, "a Dense module has no linear.weight"))?;
        sources.insert(TensorKey::outside_layers(*role), vec![tensor.into()]);
    }
    for (role, bytes) in &derived_tensors {
        let tensor = Tensor { kind: TensorType::F32, shape: vec![bytes.len() as u64 / 4], bytes };
        sources.insert(TensorKey::outside_layers(*role), vec![tensor.into()]);
    }
    let tensors = sources
        .iter()
        .map(|(tensor_key, stack)| tensor_key.describe(&config, stack, kind))
        .collect::<Result<_>>()?;
    let mut header = Header { metadata, tensors };
    arch::describe(&header)?;
    ensure!(
        config.ties_embeddings
            || !matches!(head, Head::Logits)
            || sources.keys().any(|tensor_key| tensor_key.role == TensorRole::Output),
        CorruptModel,
        "the checkpoint has no output head, and config.json does not tie it to the embeddings"
    );
    if let Some(scheme) = scheme {
        import::choose_types((scheme, wanted), &config, &sources, &mut header, progress)?;
    }
    output.write(&write_header(&mut header))?;

    let mut written = 0;
    let total = header.tensors.iter().map(|tensor| tensor.bytes).sum();
    for ((tensor_key, stack), info) in sources.iter().zip(&header.tensors) {
        tensor_key
            .write(&config, (stack, None), info, &mut output)
            .map_err(|error| error.within(&info.name))?;
        written += info.bytes;
        progress("Converting", written, total);
    }
    output.finish().map(|()| header)
}
