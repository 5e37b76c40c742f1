//! Streaming access to a GGUF model's weights: `SourceModel` reads them one at a time from memory maps, and
//! `ModelWriter` writes a new file in any order. No tool holds a whole model in f32.

use std::{borrow::Cow, ops::Range};

use minnow_engine::{
    Result, arch, ensure,
    format::TensorType,
    gguf::{ALIGNMENT, Header, TensorInfo, write_header},
    spec::ModelSpec,
    weights::{Weight, WeightId},
};
use minnow_native::{
    files::{AtomicFile, hex},
    inspect::refuse_speech_model,
    open::ModelFiles,
    system::MappedFile,
};
use sha2::{Digest, Sha256};

use crate::common::linalg::{Matrix, Workers};

/// Rows that are dequantized at a time, so that an embedding table is never whole in f32.
pub const CHUNK_ROWS: usize = 2048;

pub fn row_chunks(rows: usize) -> impl Iterator<Item = Range<usize>> {
    (0..rows).step_by(CHUNK_ROWS).map(move |first| first..rows.min(first + CHUNK_ROWS))
}

/// A weight's bytes, in a GGUF tensor type.
#[derive(Clone)]
pub struct EncodedWeight<'a> {
    pub kind: TensorType,
    pub bytes: Cow<'a, [u8]>,
}

impl EncodedWeight<'_> {
    /// Round-to-nearest, for the types that need no search for their scales.
    pub fn encode(kind: TensorType, values: &[f32]) -> Result<EncodedWeight<'static>> {
        let mut bytes = Vec::with_capacity(kind.bytes(values.len()));
        kind.encode(values, &mut bytes).map(|()| EncodedWeight { kind, bytes: bytes.into() })
    }

    pub fn encode_rows(
        kind: TensorType,
        matrix: &Matrix,
        workers: &Workers,
    ) -> Result<EncodedWeight<'static>> {
        let pieces = workers.map(matrix.values.chunks(32 * matrix.columns), |rows| {
            Ok(EncodedWeight::encode(kind, rows)?.bytes)
        });
        Ok(EncodedWeight { kind, bytes: pieces.into_iter().collect::<Result<Vec<_>>>()?.concat().into() })
    }

    pub fn borrow(&self) -> EncodedWeight<'_> {
        EncodedWeight { kind: self.kind, bytes: self.bytes[..].into() }
    }

    /// Dequantizes some rows: `[rows.len(), columns]`.
    pub fn decode(&self, columns: usize, rows: Range<usize>) -> Matrix {
        let mut matrix = Matrix::zeros(rows.len(), columns);
        let row_bytes = self.kind.bytes(columns);
        self.kind.decode(&self.bytes[rows.start * row_bytes..rows.end * row_bytes], &mut matrix.values);
        matrix
    }
}

/// The model that a tool starts from.
pub struct SourceModel {
    pub header: Header,
    pub spec: ModelSpec,
    pub files: ModelFiles,
    maps: Vec<MappedFile>,
}

impl SourceModel {
    pub fn open(files: ModelFiles) -> Result<Self> {
        let header = files.header()?;
        let maps = files.map()?;
        let spec = arch::describe(&header).map_err(|error| error.within(files.name()))?;
        refuse_speech_model(&files, &spec)?;
        Ok(Self { header, spec, files, maps })
    }

    pub fn name(&self, id: WeightId) -> &str {
        &self.spec.sources[id].tensor
    }

    pub fn stored(&self, id: WeightId) -> EncodedWeight<'_> {
        let weight = &self.spec.weights[id];
        let shards = Vec::from_iter(self.maps.iter().map(MappedFile::bytes));
        EncodedWeight { kind: weight.kind, bytes: self.spec.sources[id].read(weight, &shards) }
    }

    pub fn tensor(&self, tensor: &TensorInfo) -> EncodedWeight<'_> {
        let bytes = &self.maps[tensor.shard].bytes()[tensor.offset as usize..][..tensor.bytes as usize];
        EncodedWeight { kind: tensor.kind, bytes: bytes.into() }
    }

    pub fn rows(&self, id: WeightId, rows: Range<usize>) -> Matrix {
        self.stored(id).decode(self.spec.weights[id].columns, rows)
    }

    pub fn matrix(&self, id: WeightId) -> Matrix {
        self.rows(id, 0..self.spec.weights[id].rows)
    }

    /// Drops the mapped pages that have been read from the process's resident memory.
    pub fn release(&self) {
        self.maps.iter().for_each(|map| map.release(0..map.bytes().len()));
    }

    /// Reads every weight, so that a damaged one is named before any long work.
    pub fn check(&self, workers: &Workers) -> Result<()> {
        for (id, weight) in self.spec.weights.iter().enumerate() {
            let stored = self.stored(id);
            let fits = |rows| {
                let values = stored.decode(weight.columns, rows).values;
                values.iter().all(|value| value.is_finite() && (!weight.is_matrix || value.abs() <= 65504.0))
            };
            ensure!(
                !workers.map(row_chunks(weight.rows), fits).contains(&false),
                CorruptModel,
                "{}: tensor {} holds a value that is not finite, or is too large for f16",
                self.files.name(),
                self.name(id)
            );
            self.release();
        }
        Ok(())
    }

    pub fn sha256(&self) -> String {
        sha256(&self.maps)
    }

    /// The header for a file that is made from this one, with a record of that under `minnow.TOOL`.
    pub fn derived_header(&self, tool: &str) -> Header {
        let mut header = self.header.clone();
        let prefix = format!("minnow.{tool}.");
        header.metadata.0.retain(|key, _| !key.starts_with("split.") && !key.starts_with(&prefix));
        header.metadata.set(&format!("{prefix}version"), 1);
        header.metadata.set(&format!("{prefix}source_sha256"), &self.sha256()[..]);
        header
    }
}

/// The SHA-256 of a file, or of its shards in order.
pub fn sha256(maps: &[MappedFile]) -> String {
    let mut hasher = Sha256::new();
    for map in maps {
        for piece in map.bytes().chunks(64 << 20) {
            hasher.update(piece);
            map.release(0..map.bytes().len());
        }
    }
    hex(&hasher.finalize())
}

/// The size of the file that a header describes.
pub fn file_bytes(header: &Header) -> u64 {
    let tensors: u64 = header.tensors.iter().map(|tensor| tensor.bytes.next_multiple_of(ALIGNMENT)).sum();
    write_header(&mut header.clone()).len() as u64 + tensors
}

/// Writes a new model, whose weights may come in any order.
pub struct ModelWriter {
    pub header: Header,
    pub spec: ModelSpec,
    output: AtomicFile,
}

impl ModelWriter {
    /// Fills the whole file with zeros first, so that a full disk shows before the work and not after.
    pub fn start(mut output: AtomicFile, mut header: Header) -> Result<Self> {
        header.tensors.iter_mut().for_each(|tensor| tensor.shard = 0);
        let start = write_header(&mut header);
        output.write(&start)?;
        let zeros = vec![0; 1 << 20];
        let total = file_bytes(&header);
        for at in (start.len() as u64..total).step_by(zeros.len()) {
            output.write(&zeros[..(total - at).min(1 << 20) as usize])?;
        }
        Ok(Self { spec: arch::describe(&header)?, header, output })
    }

    pub fn write_weight(&mut self, id: WeightId, stored: &EncodedWeight) -> Result<()> {
        let weight = &self.spec.weights[id];
        let source = &self.spec.sources[id];
        let Weight { kind, rows, .. } = *weight;
        ensure!(
            stored.kind == kind && stored.bytes.len() as u64 == weight.bytes(),
            Internal,
            "{} was made in the wrong type or size",
            source.tensor
        );
        for (row, run) in
            (0..rows).step_by(source.run_rows).zip(stored.bytes.chunks(source.run_rows * weight.row_bytes()))
        {
            self.output.write_at(source.locate(weight, row).0, run)?;
        }
        Ok(())
    }

    /// Writes one of the header's tensors whole.
    pub fn write_tensor(&mut self, index: usize, bytes: &[u8]) -> Result<()> {
        self.output.write_at(self.header.tensors[index].offset, bytes)
    }

    /// Copies each tensor that has the same name, type and shape in both models. Later writes may overwrite them.
    pub fn copy_unchanged(&mut self, original: &SourceModel) -> Result<()> {
        for index in 0..self.header.tensors.len() {
            let new = &self.header.tensors[index];
            let is_unchanged =
                |old: &&TensorInfo| (&old.name, old.kind, &old.shape) == (&new.name, new.kind, &new.shape);
            if let Some(old) = original.header.tensors.iter().find(is_unchanged) {
                self.write_tensor(index, &original.tensor(old).bytes)?;
                original.release();
            }
        }
        Ok(())
    }

    pub fn finish(self) -> Result<Header> {
        self.output.finish().map(|()| self.header)
    }
}
