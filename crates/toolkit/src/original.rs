//! A model file that a tool reads weight by weight, and a new one that it writes the same way.

use std::{borrow::Cow, ops::Range};

use minnow_engine::{
    Result, arch, ensure,
    format::TensorType,
    gguf::{ALIGNMENT, Header, TensorInfo, write_header},
    spec::ModelSpec,
    weights::{Weight, WeightId},
};
use sha2::{Digest, Sha256};

use crate::{
    files::{Output, hex},
    math::{Matrix, Workers},
    open::ModelFiles,
    system::MappedFile,
};

/// Rows that are decoded at a time, so that a vocabulary's table is never whole in f32.
pub const SLAB_ROWS: usize = 2048;

pub fn slabs(rows: usize) -> impl Iterator<Item = Range<usize>> {
    (0..rows).step_by(SLAB_ROWS).map(move |first| first..rows.min(first + SLAB_ROWS))
}

/// A weight, as a file would hold it.
#[derive(Clone)]
pub struct Stored<'a> {
    pub kind: TensorType,
    pub bytes: Cow<'a, [u8]>,
}

impl Stored<'_> {
    /// By plain rounding, for the types that need no search.
    pub fn encode(kind: TensorType, values: &[f32]) -> Result<Stored<'static>> {
        let mut bytes = Vec::with_capacity(kind.bytes(values.len()));
        kind.encode(values, &mut bytes).map(|()| Stored { kind, bytes: bytes.into() })
    }

    pub fn encode_rows(kind: TensorType, matrix: &Matrix, workers: &Workers) -> Result<Stored<'static>> {
        let pieces = workers
            .map(matrix.values.chunks(32 * matrix.columns), |rows| Ok(Stored::encode(kind, rows)?.bytes));
        Ok(Stored { kind, bytes: pieces.into_iter().collect::<Result<Vec<_>>>()?.concat().into() })
    }

    pub fn borrow(&self) -> Stored<'_> {
        Stored { kind: self.kind, bytes: self.bytes[..].into() }
    }

    pub fn decode(&self, columns: usize, rows: Range<usize>) -> Matrix {
        let (mut matrix, row_bytes) = (Matrix::zeros(rows.len(), columns), self.kind.bytes(columns));
        self.kind.decode(&self.bytes[rows.start * row_bytes..rows.end * row_bytes], &mut matrix.values);
        matrix
    }
}

pub struct Original {
    pub header: Header,
    pub spec: ModelSpec,
    pub files: ModelFiles,
    maps: Vec<MappedFile>,
}

impl Original {
    pub fn open(files: ModelFiles) -> Result<Self> {
        let (header, maps) = (files.header()?, files.map()?);
        let spec = arch::describe(&header).map_err(|error| error.within(files.name()))?;
        Ok(Self { header, spec, files, maps })
    }

    pub fn name(&self, id: WeightId) -> &str {
        &self.spec.sources[id].tensor
    }

    pub fn stored(&self, id: WeightId) -> Stored<'_> {
        let (weight, shards) =
            (&self.spec.weights[id], Vec::from_iter(self.maps.iter().map(MappedFile::bytes)));
        Stored { kind: weight.kind, bytes: self.spec.sources[id].read(weight, &shards) }
    }

    pub fn tensor(&self, tensor: &TensorInfo) -> Stored<'_> {
        let bytes = &self.maps[tensor.shard].bytes()[tensor.offset as usize..][..tensor.bytes as usize];
        Stored { kind: tensor.kind, bytes: bytes.into() }
    }

    pub fn rows(&self, id: WeightId, rows: Range<usize>) -> Matrix {
        self.stored(id).decode(self.spec.weights[id].columns, rows)
    }

    pub fn matrix(&self, id: WeightId) -> Matrix {
        self.rows(id, 0..self.spec.weights[id].rows)
    }

    /// Stops counting what has been read as this process's memory.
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
                !workers.map(slabs(weight.rows), fits).contains(&false),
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
        let (mut header, prefix) = (self.header.clone(), format!("minnow.{tool}."));
        header.metadata.0.retain(|key, _| !key.starts_with("split.") && !key.starts_with(&prefix));
        header.metadata.set(&format!("{prefix}version"), 1);
        header.metadata.set(&format!("{prefix}source_sha256"), &self.sha256()[..]);
        header
    }
}

/// Of a file, or of shards in a row.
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

/// A new model, whose weights come in any order.
pub struct Rewrite {
    pub header: Header,
    pub spec: ModelSpec,
    output: Output,
}

impl Rewrite {
    /// Takes all the room at once, so that a full disk shows before the work and not after.
    pub fn start(mut output: Output, mut header: Header) -> Result<Self> {
        header.tensors.iter_mut().for_each(|tensor| tensor.shard = 0);
        let start = write_header(&mut header);
        output.write(&start)?;
        let (zeros, total) = (vec![0; 1 << 20], file_bytes(&header));
        for at in (start.len() as u64..total).step_by(zeros.len()) {
            output.write(&zeros[..(total - at).min(1 << 20) as usize])?;
        }
        Ok(Self { spec: arch::describe(&header)?, header, output })
    }

    pub fn put(&mut self, id: WeightId, stored: &Stored) -> Result<()> {
        let (weight, source) = (&self.spec.weights[id], &self.spec.sources[id]);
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
    pub fn put_tensor(&mut self, index: usize, bytes: &[u8]) -> Result<()> {
        self.output.write_at(self.header.tensors[index].offset, bytes)
    }

    /// Copies each tensor that has the same name, type and shape in both. Changes are then put over them.
    pub fn copy_alike(&mut self, original: &Original) -> Result<()> {
        for index in 0..self.header.tensors.len() {
            let new = &self.header.tensors[index];
            let is_alike =
                |old: &&TensorInfo| (&old.name, old.kind, &old.shape) == (&new.name, new.kind, &new.shape);
            if let Some(old) = original.header.tensors.iter().find(is_alike) {
                self.put_tensor(index, &original.tensor(old).bytes)?;
                original.release();
            }
        }
        Ok(())
    }

    pub fn finish(self) -> Result<Header> {
        self.output.finish().map(|()| self.header)
    }
}
