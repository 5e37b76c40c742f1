//! The commands that make a smaller or a better model from one that exists.

use std::{
    num::NonZero,
    path::{Path, PathBuf},
    time::Duration,
};

use clap::{
    Args,
    builder::{PossibleValuesParser, TypedValueParser},
    value_parser,
};
use minnow_engine::{Result, format::TensorType};
use minnow_runtime::LoadOptions;
use minnow_toolkit::{
    Progress,
    corpus::{Calibration, LEAST_CALIBRATION},
    devices::thread_count,
    finetune::{Training, checkpoint_path},
    math::Workers,
    merge::merge,
    open::ModelFiles,
    original::Original,
    overwrite::FileKind,
    prune::{Kind, Pruning},
    quantize::{MIXES, Method, Mix, Quantization, Size},
    system::peak_memory_bytes,
};
use serde_json::{Value, json};

use crate::{
    args::{Force, ModelName, byte_count, finite, tensor_type},
    written,
};

#[derive(Args)]
pub struct Job {
    #[command(flatten)]
    model: ModelName,
    /// The GGUF file to write
    #[arg(short, long)]
    output: PathBuf,
    #[command(flatten)]
    force: Force,
    /// [default: one for each core, up to 8]
    #[arg(long, value_name = "N")]
    threads: Option<u32>,
}

impl Job {
    /// Adds the file's path and size to what `work` reports.
    fn run(
        &self,
        kind: FileKind,
        progress: Progress,
        work: impl FnOnce(&Original, &Path, &Workers, Progress) -> Result<Value>,
    ) -> Result<Value> {
        self.force.overwrite().check(&self.output, kind)?;
        let workers =
            Workers::spawn(thread_count(&LoadOptions::from_json(&json!({ "threads": self.threads }))?));
        let original = Original::open(self.model.find(progress)?)?;
        let (details, mut result) =
            (work(&original, &self.output, &workers, progress)?, written(&self.output));
        details.as_object().into_iter().flatten().for_each(|(key, value)| result[key] = value.clone());
        result["peakMemoryBytes"] = peak_memory_bytes().into();
        Ok(result)
    }
}

#[derive(Args)]
pub struct Sample {
    /// The most tokens of the calibration file to use [default: 16384 to quantize, 32768 to prune]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(LEAST_CALIBRATION as i64..))]
    tokens: Option<u32>,
}

impl Sample {
    fn of(&self, path: &Path, usual_tokens: u32) -> Calibration {
        Calibration { path: path.into(), tokens: self.tokens.unwrap_or(usual_tokens) as usize }
    }
}

#[derive(Args)]
pub struct Quantize {
    #[command(flatten)]
    job: Job,
    /// Q8_0, Q6_K, Q5_K_M, Q5_0, Q4_K_M, Q4_K_S, Q4_0, IQ4_NL, IQ4_XS, Q3_K_M or Q2_K
    #[arg(long = "type", value_name = "TYPE", default_value = "Q4_0", value_parser = mix)]
    mix: Mix,
    /// Choose each tensor's type to fill this size, such as 100M
    #[arg(long, value_name = "N", value_parser = byte_count, conflicts_with = "mix")]
    max_bytes: Option<u64>,
    /// [default: best with --calibration, imatrix with --imatrix, or else rtn]
    #[arg(long, value_parser = one_of(&Method::ALL, Method::name))]
    method: Option<Method>,
    /// Text, or JSONL chats, like those that the model will see
    #[arg(long, value_name = "FILE")]
    calibration: Option<PathBuf>,
    #[command(flatten)]
    sample: Sample,
    /// An importance matrix from llama.cpp, or from --save-imatrix
    #[arg(long, value_name = "FILE")]
    imatrix: Option<PathBuf>,
    /// Also write the importance matrix, as llama.cpp reads it
    #[arg(long, value_name = "FILE", conflicts_with = "imatrix")]
    save_imatrix: Option<PathBuf>,
}

impl Quantize {
    pub fn run(self, progress: Progress) -> Result<Value> {
        if let Some(path) = &self.save_imatrix {
            self.job.force.overwrite().check(path, FileKind::ImportanceMatrix)?;
        }
        let quantization = Quantization {
            size: self.max_bytes.map_or(Size::Mix(self.mix), Size::MaxBytes),
            method: self.method,
            calibration: self.calibration.map(|path| self.sample.of(&path, 16384)),
            imatrix: self.imatrix,
            save_imatrix: self.save_imatrix,
        };
        self.job.run(FileKind::Model, progress, |original, target, workers, progress| {
            quantization.run(original, target, workers, progress)
        })
    }
}

#[derive(Args)]
#[command(allow_negative_numbers = true)]
pub struct Prune {
    #[command(flatten)]
    job: Job,
    /// The share of the layers' parameters to remove, such as 0.2
    #[arg(long, value_name = "R", value_parser = finite)]
    ratio: f64,
    /// Text, or JSONL chats, like those that the model will see
    #[arg(long, value_name = "FILE")]
    calibration: PathBuf,
    #[command(flatten)]
    sample: Sample,
    /// What may go: feed-forward channels, groups of attention heads, whole layers
    #[arg(long, value_name = "KIND,…", value_delimiter = ',', default_value = "channels", value_parser = one_of(&Kind::ALL, Kind::name))]
    kinds: Vec<Kind>,
    /// Keep widths multiples of this. The K types need 256
    #[arg(long, value_name = "N", default_value = "32")]
    multiple: NonZero<usize>,
}

impl Prune {
    pub fn run(self, progress: Progress) -> Result<Value> {
        // A refit has more to make up for here, so it gains more from text.
        let calibration = self.sample.of(&self.calibration, 32768);
        let pruning =
            Pruning { ratio: self.ratio, kinds: self.kinds, multiple: self.multiple.get(), calibration };
        self.job.run(FileKind::Model, progress, |original, target, workers, progress| {
            pruning.run(original, target, workers, progress)
        })
    }
}

#[derive(Args)]
#[command(allow_negative_numbers = true)]
pub struct Finetune {
    #[command(flatten)]
    job: Job,
    /// Text, or JSONL chats, of which the assistant's turns are learnt
    #[arg(long, value_name = "FILE")]
    data: PathBuf,
    /// Learn this model's predictions, at every token of the data
    #[arg(long, value_name = "MODEL")]
    teacher: Option<String>,
    #[arg(long, value_name = "N", default_value_t = 16, value_parser = value_parser!(u16).range(1..=512))]
    rank: u16,
    /// The change is scaled by this over the rank [default: the rank]
    #[arg(long, value_name = "A", value_parser = positive)]
    alpha: Option<f32>,
    /// The peak, after the warm-up
    #[arg(long, value_name = "R", default_value_t = 0.001, value_parser = positive)]
    learning_rate: f32,
    #[arg(long, value_name = "D", default_value_t = 0.01, value_parser = share)]
    weight_decay: f64,
    /// The greatest length of a gradient
    #[arg(long, value_name = "L", default_value_t = 1.0, value_parser = positive)]
    clip: f32,
    /// Passes over the data
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u16).range(1..=1000))]
    epochs: u16,
    /// Take this many steps, with as many passes as they need
    #[arg(long, value_name = "N", conflicts_with = "epochs", value_parser = value_parser!(u32).range(1..=1_000_000))]
    steps: Option<u32>,
    /// Tokens whose gradients make one step
    #[arg(long, value_name = "N", default_value = "1024")]
    batch_tokens: NonZero<usize>,
    /// The most tokens in an example. Text is cut into pieces of this length
    #[arg(long, value_name = "N", default_value_t = 512)]
    context: usize,
    /// Leave out chats that are longer than the context, and list them
    #[arg(long)]
    skip_long: bool,
    /// The share of the examples to hold out, up to about 8,000 tokens
    #[arg(long, value_name = "SHARE", default_value_t = 0.05, value_parser = share)]
    validation: f64,
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Of the adapter's file: f16 or f32
    #[arg(long = "type", value_name = "TYPE", default_value = "f16", ignore_case = true, value_parser = one_of(&[TensorType::F16, TensorType::F32], TensorType::name))]
    kind: TensorType,
    /// Between checkpoints, which go to OUTPUT.checkpoint
    #[arg(long, value_name = "SECONDS", default_value_t = 60)]
    save_every: u64,
    /// Start again, and replace any checkpoint
    #[arg(long)]
    restart: bool,
}

impl Finetune {
    pub fn run(self, progress: Progress) -> Result<Value> {
        if self.restart {
            self.job.force.overwrite().check(&checkpoint_path(&self.job.output), FileKind::Checkpoint)?;
        }
        let training = Training {
            data: self.data,
            teacher: self
                .teacher
                .map(|name| Original::open(ModelFiles::find(&name, progress)?))
                .transpose()?,
            rank: self.rank.into(),
            alpha: self.alpha.unwrap_or(self.rank.into()),
            learning_rate: self.learning_rate,
            weight_decay: self.weight_decay as f32,
            clip: self.clip,
            epochs: self.epochs.into(),
            steps: self.steps.map(|steps| steps as usize),
            batch_tokens: self.batch_tokens.get(),
            context: self.context,
            skips_long: self.skip_long,
            validation: self.validation,
            seed: self.seed,
            kind: self.kind,
            save_every: Duration::from_secs(self.save_every),
            restarts: self.restart,
        };
        self.job.run(FileKind::Adapter, progress, |base, target, workers, progress| {
            training.run(base, target, workers, progress)
        })
    }
}

#[derive(Args)]
pub struct Merge {
    #[command(flatten)]
    job: Job,
    /// A LoRA adapter in GGUF
    adapter: String,
    /// For the matrices that change [default: their own if that is a float, or else f16]
    #[arg(long = "type", value_name = "TYPE", value_parser = tensor_type)]
    kind: Option<TensorType>,
}

impl Merge {
    pub fn run(self, progress: Progress) -> Result<Value> {
        let adapter = ModelFiles::find(&self.adapter, progress)?;
        self.job.run(FileKind::Model, progress, |original, target, workers, progress| {
            merge((original, &adapter), target, self.kind, workers, progress)
        })
    }
}

fn one_of<T: Copy + Send + Sync>(
    all: &'static [T],
    name: fn(T) -> &'static str,
) -> impl TypedValueParser<Value = T> {
    let find = move |text: String| all.iter().copied().find(|&item| name(item).eq_ignore_ascii_case(&text));
    PossibleValuesParser::new(all.iter().map(|&item| name(item)))
        .try_map(move |text| find(text).ok_or("it is unknown"))
}

fn mix(name: &str) -> std::result::Result<Mix, String> {
    Mix::named(name).ok_or_else(|| format!("the types are {}", MIXES.map(|mix| mix.name).join(", ")))
}

fn positive(text: &str) -> std::result::Result<f32, &'static str> {
    Some(finite(text)? as f32)
        .filter(|number| number.is_normal() && *number > 0.0)
        .ok_or("it must be above 0")
}

fn share(text: &str) -> std::result::Result<f64, &'static str> {
    Some(finite(text)?)
        .filter(|number| (0.0..1.0).contains(number))
        .ok_or("it must be at least 0, and less than 1")
}
