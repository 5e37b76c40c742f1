//! Training checkpoints: the LoRA parameters and AdamW's state, in a GGUF file beside the adapter's.

use std::path::{Path, PathBuf};

use minnow_engine::{
    Result, ensure,
    format::TensorType,
    gguf::{ALIGNMENT, Header, Metadata, TensorInfo, read_header, write_header},
};
use minnow_native::{files::write_atomically, system::MappedFile};
use xxhash_rust::xxh3::xxh3_64;

use super::optimizer::AdamW;

const VERSION: usize = 1;
const TENSORS: [&str; 3] = ["values", "means", "squares"];

#[derive(Clone, Debug, PartialEq)]
pub struct TrainingState {
    pub optimizer: AdamW,
    /// The loss of the first step, and an exponential moving average of the loss.
    pub first_loss: f32,
    pub recent_loss: f32,
    /// The validation loss before training.
    pub first_validation: Option<f32>,
}

pub struct Checkpoint {
    pub path: PathBuf,
    /// A digest of everything that a run must share with the one that it resumes.
    pub run: String,
}

pub fn checkpoint_path(adapter: &Path) -> PathBuf {
    adapter.with_added_extension("checkpoint")
}

impl Checkpoint {
    pub fn save(&self, state: &TrainingState) -> Result<()> {
        let mut header = Header::default();
        let mut data = Vec::new();
        let AdamW { params, first_moments, second_moments, steps } = &state.optimizer;
        for (name, values) in TENSORS.into_iter().zip([params, first_moments, second_moments]) {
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
        write_atomically(&self.path, &[write_header(&mut header), data].concat())
    }

    /// None if there is no file. `param_count` is the number of parameters in the adapter.
    pub fn load(&self, param_count: usize) -> Result<Option<TrainingState>> {
        let read = || self.read(MappedFile::open(&self.path)?.bytes(), param_count);
        self.path.exists().then(read).transpose().map_err(|mut error| {
            error.message += "; move it away, or give --restart";
            error.within(&self.path.display().to_string())
        })
    }

    fn read(&self, file: &[u8], param_count: usize) -> Result<TrainingState> {
        let Header { metadata, tensors } = read_header(file)?;
        let version = metadata.require("checkpoint.version", Metadata::int)?;
        ensure!(version == VERSION, UnsupportedModel, "it has version {version}, which needs a newer Minnow");
        ensure!(
            metadata.string("checkpoint.run")? == Some(&self.run),
            InvalidArgument,
            "it is from a run with another model, other data or other settings"
        );
        let is_expected =
            |(tensor, name): (&TensorInfo, _)| tensor.name == name && tensor.bytes == 4 * param_count as u64;
        ensure!(
            tensors.iter().zip(TENSORS).filter(|&pair| is_expected(pair)).count() == TENSORS.len()
                && metadata.string("checkpoint.xxh3")?
                    == Some(&format!("{:016x}", xxh3_64(&file[tensors[0].offset as usize..]))),
            Integrity,
            "it is damaged"
        );
        let [params, first_moments, second_moments] = [0, 1, 2].map(|at| {
            let mut values = vec![0.0; param_count];
            TensorType::F32.decode(&file[tensors[at].offset as usize..], &mut values);
            values
        });
        Ok(TrainingState {
            optimizer: AdamW {
                params,
                first_moments,
                second_moments,
                steps: metadata.require("checkpoint.steps", Metadata::int)?,
            },
            first_loss: metadata.require("checkpoint.first_loss", Metadata::float)?,
            recent_loss: metadata.require("checkpoint.recent_loss", Metadata::float)?,
            first_validation: metadata.float("checkpoint.first_validation")?,
        })
    }
}
