//! Writes a Hugging Face checkpoint as one GGUF file.

mod checkpoint;
mod config;
mod vocabulary;

use std::path::Path;

use minnow_engine::{
    Result,
    arch::{self, Role},
    bail, ensure,
    format::TensorType,
    gguf::{ALIGNMENT, Header, TensorInfo, write_header},
    tokenizer::Tokenizer,
};

use self::{
    checkpoint::{Checkpoint, Tensor},
    config::Config,
};
use crate::{Progress, files::Output};

/// The types that can be written, each with its `general.file_type`.
const FILE_TYPES: [(TensorType, u32); 5] = [
    (TensorType::F16, 1),
    (TensorType::Q8_0, 7),
    (TensorType::Q4_0, 2),
    (TensorType::BF16, 32),
    (TensorType::F32, 0),
];

/// `source` is a folder or an `hf:` name. Returns the header that was written.
pub fn convert(source: &str, target: &Path, kind: TensorType, progress: Progress) -> Result<Header> {
    let Some(&(_, file_type)) = FILE_TYPES.iter().find(|known| known.0 == kind) else {
        let names = FILE_TYPES.map(|known| known.0.name()).join(", ");
        bail!(InvalidArgument, "cannot convert to {}; the choices are {names}", kind.name());
    };
    // Whatever can fail without the weights does so before they are downloaded.
    let mut output = Output::create(target)?;
    let checkpoint = Checkpoint::open(source)?;
    let config = Config::read(&checkpoint.required_json("config.json", progress)?)?;
    let mut metadata = config.metadata();
    metadata.set("general.name", checkpoint.name.as_str());
    metadata.set("general.file_type", file_type);
    metadata.set("general.quantization_version", 2);
    vocabulary::describe(&checkpoint, &config, &mut metadata, progress)?;
    Tokenizer::new(&metadata)?;

    let files = checkpoint.weight_files(progress)?;
    let divisors = config
        .rope_divisors()?
        .map(|values| values.iter().flat_map(|value| value.to_le_bytes()).collect::<Vec<_>>());
    let mut sources = Vec::new();
    for (name, tensor) in checkpoint::tensors(&files)? {
        match Role::of_checkpoint_tensor(&name) {
            Some((Role::Output, _)) if config.ties_embeddings => {}
            Some((role, layer)) => sources.push((layer, role, tensor)),
            // Older checkpoints save this table, which follows from the configuration.
            None if name.ends_with("rotary_emb.inv_freq") => {}
            None => bail!(UnsupportedModel, "the checkpoint has a tensor that Minnow would not use, {name}"),
        }
    }
    sources.extend(divisors.as_deref().map(|bytes| {
        (
            None,
            Role::RopeDivisors,
            Tensor { kind: TensorType::F32, shape: vec![bytes.len() as u64 / 4], bytes },
        )
    }));
    sources.sort_by_key(|&(layer, role, _)| (layer, role));
    ensure!(
        config.ties_embeddings || sources.iter().any(|source| source.1 == Role::Output),
        CorruptModel,
        "the checkpoint has no output head, and config.json does not tie it to the embeddings"
    );

    let head = if config.ties_embeddings { Role::Embedding } else { Role::Output };
    let describe = |(layer, role, tensor): &(Option<usize>, Role, Tensor)| {
        TensorInfo::new(
            role.name(layer.unwrap_or(0)),
            tensor.shape.clone(),
            stored_type(kind, &tensor.shape, *role == head),
        )
    };
    let mut header = Header { metadata, tensors: sources.iter().map(describe).collect::<Result<_>>()? };
    arch::describe(&header)?;
    output.write(&write_header(&mut header))?;

    let (mut written, total) = (0, header.tensors.iter().map(|tensor| tensor.bytes).sum());
    for ((_, role, source), info) in sources.iter().zip(&header.tensors) {
        let interleaves =
            config.architecture.interleaves_rotary_rows && matches!(role, Role::Query | Role::Key);
        let head_size = interleaves.then_some(config.dimensions.head_size as usize);
        write_tensor(source, info, head_size, &mut output).map_err(|error| error.within(&info.name))?;
        written += info.bytes;
        progress("Converting", written, total);
    }
    output.finish().map(|()| header)
}

fn stored_type(wanted: TensorType, shape: &[u64], is_output_head: bool) -> TensorType {
    match wanted {
        _ if shape.len() < 2 => TensorType::F32,
        _ if !shape[0].is_multiple_of(wanted.block().0 as u64) => TensorType::F16,
        // Its errors reach the logits directly.
        TensorType::Q4_0 if is_output_head => TensorType::Q8_0,
        _ => wanted,
    }
}

/// With a `head_size`, row `i` of a head and row `i + head_size / 2` become neighbours.
fn write_tensor(
    source: &Tensor,
    info: &TensorInfo,
    head_size: Option<usize>,
    output: &mut Output,
) -> Result<()> {
    let mut values = vec![0.0; info.shape[0] as usize];
    let (row_bytes, mut encoded) = (source.kind.bytes(values.len()), Vec::new());
    for row in 0..source.bytes.len() / row_bytes {
        let from = head_size.map_or(row, |size| row - row % size + row % size / 2 + row % 2 * (size / 2));
        source.kind.decode(&source.bytes[from * row_bytes..][..row_bytes], &mut values);
        encoded.clear();
        info.kind.encode(&values, &mut encoded)?;
        output.write(&encoded)?;
    }
    output.write(&vec![0; (info.bytes.next_multiple_of(ALIGNMENT) - info.bytes) as usize])
}
