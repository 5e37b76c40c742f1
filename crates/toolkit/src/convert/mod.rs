//! Writes a Hugging Face checkpoint or adapter as one GGUF file.

mod adapter;
mod checkpoint;
mod config;
mod families;
mod generation;
mod import;
mod packed;
mod rope;
mod tensors;
mod vocabulary;

use std::path::Path;

use minnow_engine::{
    Result,
    arch::{self, Role},
    bail, ensure,
    format::TensorType,
    gguf::{Header, write_header},
    tokenizer::Tokenizer,
};
use serde_json::Value;

pub use self::import::import_summary;
use self::{checkpoint::Checkpoint, config::Config, packed::Scheme, tensors::Place};
use crate::{Progress, files::Output, overwrite::FileKind, safetensors::Tensor};

/// The types that can be written, each with its `general.file_type`.
const FILE_TYPES: [(TensorType, u32); 5] = [
    (TensorType::F16, 1),
    (TensorType::Q8_0, 7),
    (TensorType::Q4_0, 2),
    (TensorType::BF16, 32),
    (TensorType::F32, 0),
];

/// They are small and sensitive, and llama.cpp takes them only as F32.
pub const EXACT_ROLES: [Role; 5] =
    [Role::ConvolutionTaps, Role::RecurrenceTaps, Role::Router, Role::Positions, Role::Segments];

/// What `source` becomes.
pub fn output_kind(source: &str, progress: Progress) -> Result<FileKind> {
    let is_model = Checkpoint::open(source)?.json("adapter_config.json", progress)?.is_null();
    Ok(if is_model { FileKind::Model } else { FileKind::Adapter })
}

/// `source` is a folder or an `hf:` name. Returns the header that was written.
pub fn convert(source: &str, target: &Path, kind: TensorType, progress: Progress) -> Result<Header> {
    convert_with_base(source, None, target, kind, progress)
}

/// `base` is the checkpoint that an adapter changes, in place of the one that it names.
/// With no `kind`, floats become F16, and a quantised matrix takes the smallest type that holds it.
pub fn convert_with_base(
    source: &str,
    base: Option<&str>,
    target: &Path,
    kind: impl Into<Option<TensorType>>,
    progress: Progress,
) -> Result<Header> {
    let wanted = kind.into();
    let kind = wanted.unwrap_or(TensorType::F16);
    let Some(&(_, file_type)) = FILE_TYPES.iter().find(|known| known.0 == kind) else {
        let names = FILE_TYPES.map(|known| known.0.name()).join(", ");
        bail!(InvalidArgument, "cannot convert to {}; the choices are {names}", kind.name());
    };
    // Whatever can fail without the weights does so before they are downloaded.
    let mut output = Output::create(target)?;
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
    let mut config = Config::read(&checkpoint.required_json("config.json", progress)?)?;
    let scheme = match &config.json["quantization_config"] {
        Value::Null => Scheme::read(&checkpoint.json("quantize_config.json", progress)?)?,
        settings => Scheme::read(settings)?,
    };
    if let Some(pooling) = pooling(&checkpoint, progress)? {
        config.set("pooling_type", pooling);
    }
    let mut metadata = config.metadata.clone();
    metadata.set("general.name", checkpoint.name.as_str());
    metadata.set("general.file_type", file_type);
    metadata.set("general.quantization_version", 2);
    vocabulary::describe(&checkpoint, &config, &mut metadata, progress)?;
    generation::describe(&checkpoint.json("generation_config.json", progress)?, &mut metadata);
    Tokenizer::new(&metadata)?;

    let files = checkpoint.weight_files(progress)?;
    let to_bytes = |values: &[f32]| values.iter().flat_map(|value| value.to_le_bytes()).collect::<Vec<_>>();
    let derived: Vec<_> = config.derived.iter().map(|(role, values)| (*role, to_bytes(values))).collect();
    let mut sources = tensors::arrange(&config, checkpoint::tensors(&files, scheme)?)?;
    for (role, bytes) in &derived {
        let tensor = Tensor { kind: TensorType::F32, shape: vec![bytes.len() as u64 / 4], bytes };
        sources.insert(Place::outside_layers(*role), vec![tensor.into()]);
    }
    let tensors =
        sources.iter().map(|(place, stack)| place.describe(&config, stack, kind)).collect::<Result<_>>()?;
    let mut header = Header { metadata, tensors };
    let spec = arch::describe(&header)?;
    config.check_against(&spec)?;
    ensure!(
        config.ties_embeddings
            || spec.pooling().is_some()
            || sources.keys().any(|place| place.role == Role::Output),
        CorruptModel,
        "the checkpoint has no output head, and config.json does not tie it to the embeddings"
    );
    if let Some(scheme) = scheme {
        import::plan((scheme, wanted), &config, &sources, &mut header, progress)?;
    }
    output.write(&write_header(&mut header))?;

    let (mut written, total) = (0, header.tensors.iter().map(|tensor| tensor.bytes).sum());
    for ((place, stack), info) in sources.iter().zip(&header.tensors) {
        place.write(&config, (stack, None), info, &mut output).map_err(|error| error.within(&info.name))?;
        written += info.bytes;
        progress("Converting", written, total);
    }
    output.finish().map(|()| header)
}

/// GGUF's number for how a sentence-transformers checkpoint pools.
fn pooling(checkpoint: &Checkpoint, progress: Progress) -> Result<Option<u32>> {
    let mut pooling = None;
    for module in checkpoint.json("modules.json", progress)?.as_array().into_iter().flatten() {
        match module["type"].as_str().and_then(|path| path.rsplit('.').next()) {
            Some("Transformer" | "Normalize") => {}
            Some("Pooling") => {
                let settings = checkpoint.required_json("1_Pooling/config.json", progress)?;
                let mut modes: Vec<_> = settings["pooling_mode"].as_str().into_iter().collect();
                let flags = settings.as_object().into_iter().flatten().filter(|(_, value)| **value == true);
                modes.extend(flags.filter_map(|(key, _)| key.strip_prefix("pooling_mode_")));
                pooling = Some(match modes[..] {
                    ["mean" | "mean_tokens"] => 1,
                    ["cls" | "cls_token"] => 2,
                    ["lasttoken"] => 3,
                    _ => bail!(UnsupportedModel, "the pooling {modes:?} is not supported"),
                });
            }
            _ => bail!(UnsupportedModel, "the module {} is not supported", module["type"]),
        }
    }
    Ok(pooling)
}
