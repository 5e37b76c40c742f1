//! Splits a model into GGUF shards, in the format of llama.cpp's `gguf-split`.

use std::path::{Path, PathBuf};

use minnow_engine::{
    Result, ensure, error,
    gguf::{ALIGNMENT, Header, Metadata, TensorInfo, Value, ValueType, write_header},
    lora::is_adapter,
};
use minnow_native::{Progress, files::AtomicFile, open::ModelFiles};

use crate::common::overwrite::{FileKind, Overwrite};

/// Each shard is an open file until all are written.
const MAX_SHARDS: usize = 200;

fn shard_header(model: &Header, tensors: &[TensorInfo], number: usize, count: usize) -> Header {
    let mut metadata = if number == 0 { model.metadata.clone() } else { Metadata::default() };
    metadata.0.retain(|key, _| !key.starts_with("split."));
    if count > 1 {
        metadata.set("split.no", Value::Int(number as i128, ValueType::U16));
        metadata.set("split.count", Value::Int(count as i128, ValueType::U16));
        metadata.set("split.tensors.count", Value::Int(model.tensors.len() as i128, ValueType::I32));
    }
    Header { metadata, tensors: tensors.to_vec() }
}

/// A tensor is never cut, so one that is over the limit gets a shard of its own.
fn group(model: &Header, max_bytes: u64) -> Vec<&[TensorInfo]> {
    let header_bytes = |number| write_header(&mut shard_header(model, &[], number, 2)).len() as u64;
    let cost = |tensor: &TensorInfo| {
        let description = 24 + tensor.name.len() + 8 * tensor.shape.len();
        description as u64 + tensor.bytes.next_multiple_of(ALIGNMENT)
    };
    let mut groups = Vec::new();
    let mut rest = &model.tensors[..];
    while !rest.is_empty() {
        let mut bytes = header_bytes(groups.len()) + ALIGNMENT;
        let fitting = rest.iter().take_while(|tensor| {
            bytes += cost(tensor);
            bytes <= max_bytes
        });
        let (taken, left) = rest.split_at(fitting.count().max(1));
        groups.push(taken);
        rest = left;
    }
    groups
}

/// The shards are `PREFIX-00001-of-0000N.gguf`. None takes its name before all are written.
pub fn split(
    model: &ModelFiles,
    prefix: &Path,
    max_bytes: u64,
    overwrite: Overwrite,
    progress: Progress,
) -> Result<Vec<PathBuf>> {
    let header = model.header()?;
    let sources = model.map()?;
    let groups = group(&header, max_bytes);
    let count = groups.len();
    ensure!(count > 0, InvalidArgument, "the file has no tensors");
    ensure!(
        count <= MAX_SHARDS,
        InvalidArgument,
        "that makes {count} shards, and the limit is {MAX_SHARDS}; raise --max-bytes"
    );
    let mut written = 0;
    let total = header.tensors.iter().map(|tensor| tensor.bytes).sum();
    let mut paths = Vec::new();
    let mut outputs = Vec::new();
    for (number, tensors) in groups.into_iter().enumerate() {
        let mut path = prefix.as_os_str().to_owned();
        path.push(format!("-{:05}-of-{count:05}.gguf", number + 1));
        overwrite
            .check(path.as_ref(), if is_adapter(&header) { FileKind::Adapter } else { FileKind::Model })?;
        let mut output = AtomicFile::create(path.as_ref())?;
        output.write(&write_header(&mut shard_header(&header, tensors, number, count)))?;
        for tensor in tensors {
            let source = &sources[tensor.shard];
            let start = tensor.offset as usize;
            let range = start..start + tensor.bytes as usize;
            let bytes = source.bytes().get(range.clone());
            output
                .write(bytes.ok_or_else(|| error!(CorruptModel, "the file ends inside {}", tensor.name))?)?;
            output.write(&vec![0; (tensor.bytes.next_multiple_of(ALIGNMENT) - tensor.bytes) as usize])?;
            source.release(range);
            written += tensor.bytes;
            progress("Splitting", written, total);
        }
        output.flushed_path()?;
        paths.push(path.into());
        outputs.push(output);
    }
    outputs.into_iter().try_for_each(AtomicFile::finish).map(|()| paths)
}
