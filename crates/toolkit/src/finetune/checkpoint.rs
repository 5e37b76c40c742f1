//! The state of a run, in a GGUF file beside the adapter that it will become.

use std::path::{Path, PathBuf};

use minnow_engine::{
    Result, ensure,
    format::TensorType,
    gguf::{ALIGNMENT, Header, Metadata, TensorInfo, read_header, write_header},
};
use xxhash_rust::xxh3::xxh3_64;

use super::optimiser::AdamW;
use crate::{files::write_whole, system::MappedFile};

const VERSION: usize = 1;
const TENSORS: [&str; 3] = ["values", "means", "squares"];

#[derive(Clone, Debug, PartialEq)]
pub struct State {
    pub optimiser: AdamW,
    /// The loss of the first step, and a running mean of the latest.
    pub first_loss: f32,
    pub recent_loss: f32,
    /// Of the model with no adapter.
    pub first_validation: Option<f32>,
}

pub struct Checkpoint {
    pub path: PathBuf,
    /// Names all that a run must share with the one that it continues.
    pub run: String,
}

pub fn checkpoint_path(adapter: &Path) -> PathBuf {
    adapter.with_added_extension("checkpoint")
}

impl Checkpoint {
    pub fn save(&self, state: &State) -> Result<()> {
        let (mut header, mut data, AdamW { values, means, squares, steps }) =
            (Header::default(), Vec::new(), &state.optimiser);
        for (name, values) in TENSORS.into_iter().zip([values, means, squares]) {
            header.tensors.push(TensorInfo::new(name.into(), vec![values.len() as u64], TensorType::F32)?);
            TensorType::F32.encode(values, &mut data)?;
            data.resize(data.len().next_multiple_of(ALIGNMENT as usize), 0);
        }
        let metadata = &mut header.metadata;
        metadata.set("general.type", "checkpoint");
        metadata.set("checkpoint.version", VERSION as u32);
        metadata.set("checkpoint.run", &self.run[..]);
        metadata.set("checkpoint.xxh3", &format!("{:016x}", xxh3_64(&data))[..]);
        metadata.set("checkpoint.steps", *steps as u32);
        metadata.set("checkpoint.first_loss", state.first_loss);
        metadata.set("checkpoint.recent_loss", state.recent_loss);
        state.first_validation.inspect(|&loss| metadata.set("checkpoint.first_validation", loss));
        write_whole(&self.path, &[write_header(&mut header), data].concat())
    }

    /// None if there is no file. `length` is the number of values in the adapter.
    pub fn load(&self, length: usize) -> Result<Option<State>> {
        let read = || self.read(MappedFile::open(&self.path)?.bytes(), length);
        self.path.exists().then(read).transpose().map_err(|mut error| {
            error.message += "; move it away, or give --restart";
            error.within(&self.path.display().to_string())
        })
    }

    fn read(&self, file: &[u8], length: usize) -> Result<State> {
        let Header { metadata, tensors } = read_header(file)?;
        let version = metadata.require("checkpoint.version", Metadata::int)?;
        ensure!(version == VERSION, UnsupportedModel, "it has version {version}, which needs a newer Minnow");
        ensure!(
            metadata.string("checkpoint.run")? == Some(&self.run),
            InvalidArgument,
            "it is from a run with another model, other data or other settings"
        );
        let is_expected =
            |(tensor, name): (&TensorInfo, _)| tensor.name == name && tensor.bytes == 4 * length as u64;
        ensure!(
            tensors.iter().zip(TENSORS).filter(|&pair| is_expected(pair)).count() == TENSORS.len()
                && metadata.string("checkpoint.xxh3")?
                    == Some(&format!("{:016x}", xxh3_64(&file[tensors[0].offset as usize..]))),
            Integrity,
            "it is damaged"
        );
        let [values, means, squares] = [0, 1, 2].map(|at| {
            let mut values = vec![0.0; length];
            TensorType::F32.decode(&file[tensors[at].offset as usize..], &mut values);
            values
        });
        Ok(State {
            optimiser: AdamW {
                values,
                means,
                squares,
                steps: metadata.require("checkpoint.steps", Metadata::int)?,
            },
            first_loss: metadata.require("checkpoint.first_loss", Metadata::float)?,
            recent_loss: metadata.require("checkpoint.recent_loss", Metadata::float)?,
            first_validation: metadata.float("checkpoint.first_validation")?,
        })
    }
}
