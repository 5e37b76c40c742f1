//! The files of a Hugging Face checkpoint, in a folder or on the hub, and its tensors as readers of rows.

use std::{
    cell::RefCell,
    collections::BTreeSet,
    path::{Path, PathBuf},
    rc::Rc,
};

use minnow_engine::{Result, bail, ensure, error};
use minnow_native::{
    Progress, download::hub::Repository, files::read_text, open::display_name, system::MappedFile,
};
use minnow_runtime::hub::{Choice, HubName, Listing};
use serde_json::Value;

use super::quantized::{self, QuantScheme};
use crate::convert::safetensors;

enum Location {
    Folder(PathBuf),
    Hub(Box<Repository>, Listing),
}

pub struct Checkpoint {
    pub name: String,
    location: Location,
}

impl Checkpoint {
    pub fn open(source: &str) -> Result<Self> {
        let last_part = |path: &Path| path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        if let Some(name) = HubName::parse(source)? {
            ensure!(
                name.choice == Choice::Any,
                InvalidArgument,
                "name a whole repository: hf:{}",
                name.repository
            );
            let short_name = last_part(Path::new(&name.repository));
            let repository = Repository::new(name)?;
            let listing = repository.listing()?;
            return Ok(Self { name: short_name, location: Location::Hub(repository.into(), listing) });
        }
        match Path::new(source).canonicalize() {
            Ok(folder) if folder.is_dir() => {
                Ok(Self { name: last_part(&folder), location: Location::Folder(folder) })
            }
            _ => bail!(
                InvalidArgument,
                "{} is not a folder; give a checkpoint's folder, or hf:owner/repo",
                display_name(source)
            ),
        }
    }

    fn path(&self, file: &str, progress: Progress) -> Result<Option<PathBuf>> {
        match &self.location {
            Location::Folder(folder) => Ok(Some(folder.join(file)).filter(|path| path.is_file())),
            Location::Hub(repository, listing) => {
                listing.file(file).map(|file| repository.remote(file).fetch(progress)).transpose()
            }
        }
    }

    fn missing(&self, file: &str) -> minnow_engine::Error {
        error!(InvalidArgument, "the checkpoint {} has no {file}", self.name)
    }

    pub fn text(&self, file: &str, progress: Progress) -> Result<Option<String>> {
        self.path(file, progress)?.map(|path| read_text(&path)).transpose()
    }

    /// Null if the file is not there.
    pub fn json(&self, file: &str, progress: Progress) -> Result<Value> {
        let parse = |text: String| {
            // Python writes an infinite number as `Infinity`, as in Mamba-2's configuration.
            let parsed = serde_json::from_str(&text)
                .or_else(|_| serde_json::from_str(&text.replace("Infinity", "null")));
            parsed.map_err(|cause| error!(CorruptModel, "{file} is not JSON: {cause}"))
        };
        self.text(file, progress)?.map_or(Ok(Value::Null), parse)
    }

    pub fn required_json(&self, file: &str, progress: Progress) -> Result<Value> {
        Some(self.json(file, progress)?).filter(|json| !json.is_null()).ok_or_else(|| self.missing(file))
    }

    pub fn file(&self, name: &str, progress: Progress) -> Result<MappedFile> {
        MappedFile::open(&self.path(name, progress)?.ok_or_else(|| self.missing(name))?)
    }

    pub fn weight_files(&self, progress: Progress) -> Result<Vec<MappedFile>> {
        let index = self.json("model.safetensors.index.json", progress)?;
        let names: BTreeSet<_> = match index["weight_map"].as_object() {
            Some(map) => map.values().filter_map(Value::as_str).collect(),
            None => ["model.safetensors"].into(),
        };
        let open = |name: &str| {
            ensure!(
                !name.contains(['/', '\\']),
                CorruptModel,
                "the index names a file outside the checkpoint, {name}"
            );
            self.file(name, progress)
        };
        names.into_iter().map(open).collect()
    }
}

/// One row of a tensor.
#[derive(Clone)]
pub struct Row {
    pub values: Vec<f32>,
    /// Each value's quantization scale, if the value is an integer multiple of one. Otherwise zero.
    pub steps: Vec<f32>,
}

impl Row {
    pub fn new(length: usize) -> Self {
        Self { values: vec![0.0; length], steps: vec![0.0; length] }
    }
}

type ReadRow<'a> = Rc<dyn Fn(usize, &mut Row) + 'a>;

#[derive(Clone)]
pub struct Tensor<'a> {
    /// In GGUF's order: the length of a row comes first.
    pub shape: Vec<u64>,
    /// Whether the checkpoint stores it quantized.
    pub is_quantized: bool,
    pub read_row: ReadRow<'a>,
}

impl<'a> Tensor<'a> {
    pub fn quantized([rows, columns]: [usize; 2], read_row: impl Fn(usize, &mut Row) + 'a) -> Self {
        Self { shape: vec![columns as u64, rows as u64], is_quantized: true, read_row: Rc::new(read_row) }
    }

    /// A matrix's columns and rows.
    pub fn sides(&self) -> Result<[usize; 2]> {
        let [columns, rows] = self.shape[..] else {
            bail!(CorruptModel, "a matrix has the shape {:?}", self.shape)
        };
        Ok([columns as usize, rows as usize])
    }

    /// A matrix of these rows of this one.
    pub fn select(&self, chosen: Vec<usize>) -> Result<Self> {
        let [columns, rows] = self.sides()?;
        ensure!(chosen.iter().all(|&row| row < rows), CorruptModel, "a matrix has only {rows} rows");
        let read_row = self.read_row.clone();
        Ok(Self {
            shape: vec![columns as u64, chosen.len() as u64],
            is_quantized: self.is_quantized,
            read_row: Rc::new(move |row, out| read_row(chosen[row], out)),
        })
    }

    /// The whole matrix is in memory from the first row that is read until the last.
    pub fn transposed(self) -> Result<Self> {
        let [columns, rows] = self.sides()?;
        let held = RefCell::new(Vec::new());
        let read_row = move |column: usize, out: &mut Row| {
            let mut values = held.take();
            if values.is_empty() {
                let mut row = Row::new(columns);
                for index in 0..rows {
                    (self.read_row)(index, &mut row);
                    values.extend_from_slice(&row.values);
                }
            }
            out.values
                .iter_mut()
                .zip(values[column..].iter().step_by(columns))
                .for_each(|(to, from)| *to = *from);
            if column + 1 < columns {
                held.replace(values);
            }
        };
        Ok(Self {
            shape: vec![rows as u64, columns as u64],
            is_quantized: false,
            read_row: Rc::new(read_row),
        })
    }
}

impl<'a> From<safetensors::Tensor<'a>> for Tensor<'a> {
    fn from(safetensors::Tensor { kind, shape, bytes }: safetensors::Tensor<'a>) -> Self {
        let read_row = move |row: usize, out: &mut Row| {
            kind.decode(&bytes[row * kind.bytes(out.values.len())..], &mut out.values);
        };
        Self { shape, is_quantized: false, read_row: Rc::new(read_row) }
    }
}

pub fn tensors(files: &[MappedFile], scheme: Option<QuantScheme>) -> Result<Vec<(String, Tensor<'_>)>> {
    let mut tensors = Vec::new();
    for file in files {
        tensors.extend(safetensors::read_raw(file.bytes())?);
    }
    quantized::tensors(scheme, tensors)
}
