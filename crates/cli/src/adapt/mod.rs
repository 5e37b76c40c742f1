//! The commands that shrink or train a model: `quantize`, `prune`, `finetune` and `merge`. They need dense linear
//! algebra, so they are only built with the feature `linalg`.

mod report;

use std::{
    num::NonZero,
    path::{Path, PathBuf},
    time::Duration,
};

use clap::{
    Args, Subcommand,
    builder::{PossibleValuesParser, TypedValueParser},
    value_parser,
};
use minnow_engine::{Result, format::TensorType};
use minnow_native::{Progress, devices::thread_count, open::ModelFiles, system::peak_memory_bytes};
use minnow_runtime::LoadOptions;
use minnow_toolkit::{
    calibrate::{Calibration, MIN_CALIBRATION_TOKENS},
    common::{corpus::CorpusFormat, linalg::Workers, model_file::SourceModel, overwrite::FileKind},
    merge::merge,
    prune::{Kind, Pruning},
    quantize::{MIXES, Method, Mix, Quantization, Size},
    train::{Training, checkpoint_path},
};
use serde_json::{Value, json};

use crate::{
    Formatter,
    args::{Force, ModelName, byte_count, finite, tensor_type, threads_help},
    written,
};

const QUANTIZE_CALIBRATION_TOKENS: u32 = 16384;
/// Refitting has more error to correct after pruning than after quantising, so it gains more from extra text.
const PRUNE_CALIBRATION_TOKENS: u32 = 32768;

#[derive(Subcommand)]
pub enum Command {
    /// Write a model in smaller types
    Quantize(Quantize),
    /// Remove a model's least useful channels, heads or layers
    Prune(Prune),
    /// Train a LoRA adapter, on data or towards another model
    Finetune(Finetune),
    /// Fold a LoRA adapter into a model
    Merge(Merge),
}

impl Command {
    pub fn run(self, progress: Progress) -> Result<(Value, Formatter)> {
        Ok(match self {
            Self::Quantize(args) => (args.run(progress)?, report::quantization),
            Self::Prune(args) => (args.run(progress)?, report::pruning),
            Self::Finetune(args) => (args.run(progress)?, report::training),
            Self::Merge(args) => (args.run(progress)?, crate::report::written_file),
        })
    }
}

/// The arguments that all four commands share.
#[derive(Args)]
pub struct CommonArgs {
    #[command(flatten)]
    model: ModelName,
    /// The GGUF file to write
    #[arg(short, long)]
    output: PathBuf,
    #[command(flatten)]
    force: Force,
    #[arg(long, value_name = "N", help = threads_help())]
    threads: Option<u32>,
}

impl CommonArgs {
    /// Opens the model and runs `work` on it. Returns its result, with the output's path and size and the peak memory.
    fn run(
        &self,
        kind: FileKind,
        progress: Progress,
        work: impl FnOnce(&SourceModel, &Path, &Workers, Progress) -> Result<Value>,
    ) -> Result<Value> {
        self.force.overwrite().check(&self.output, kind)?;
        let workers =
            Workers::spawn(thread_count(&LoadOptions::from_json(&json!({ "threads": self.threads }))?));
        let source = SourceModel::open(self.model.find(progress)?)?;
        let details = work(&source, &self.output, &workers, progress)?;
        let mut result = written(&self.output);
        details.as_object().into_iter().flatten().for_each(|(key, value)| result[key] = value.clone());
        result["peakMemoryBytes"] = peak_memory_bytes().into();
        Ok(result)
    }
}

#[derive(Args)]
pub struct CalibrationArgs {
    #[arg(
        long,
        value_name = "N",
        value_parser = value_parser!(u32).range(MIN_CALIBRATION_TOKENS as i64..),
        help = format!(
            "The most tokens of the calibration file to use \
             [default: {QUANTIZE_CALIBRATION_TOKENS} to quantize, {PRUNE_CALIBRATION_TOKENS} to prune]"
        )
    )]
    tokens: Option<u32>,
    /// How to read the calibration file [default: jsonl for .jsonl, .ndjson and .json, or else text]
    #[arg(long, value_name = "FORMAT", requires = "calibration", value_parser = one_of(&CorpusFormat::ALL, CorpusFormat::name))]
    data_format: Option<CorpusFormat>,
}

impl CalibrationArgs {
    fn to_calibration(&self, path: &Path, default_tokens: u32) -> Calibration {
        Calibration {
            path: path.into(),
            format: self.data_format,
            tokens: self.tokens.unwrap_or(default_tokens) as usize,
        }
    }
}

#[derive(Args)]
pub struct Quantize {
    #[command(flatten)]
    common: CommonArgs,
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
    calibration_args: CalibrationArgs,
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
            self.common.force.overwrite().check(path, FileKind::ImportanceMatrix)?;
        }
        let quantization = Quantization {
            size: self.max_bytes.map_or(Size::Mix(self.mix), Size::MaxBytes),
            method: self.method,
            calibration: self
                .calibration
                .map(|path| self.calibration_args.to_calibration(&path, QUANTIZE_CALIBRATION_TOKENS)),
            imatrix: self.imatrix,
            save_imatrix: self.save_imatrix,
        };
        self.common.run(FileKind::Model, progress, |source, target, workers, progress| {
            quantization.run(source, target, workers, progress)
        })
    }
}

#[derive(Args)]
#[command(allow_negative_numbers = true)]
pub struct Prune {
    #[command(flatten)]
    common: CommonArgs,
    /// The fraction of the layers' parameters to remove, such as 0.2
    #[arg(long, value_name = "R", value_parser = finite)]
    ratio: f64,
    /// Text, or JSONL chats, like those that the model will see
    #[arg(long, value_name = "FILE")]
    calibration: PathBuf,
    #[command(flatten)]
    calibration_args: CalibrationArgs,
    /// What may be removed: feed-forward channels, groups of attention heads, whole layers
    #[arg(long, value_name = "KIND,…", value_delimiter = ',', default_value = "channels", value_parser = one_of(&Kind::ALL, Kind::name))]
    kinds: Vec<Kind>,
    /// Keep widths multiples of this. K-quants need 256
    #[arg(long, value_name = "N", default_value = "32")]
    multiple: NonZero<usize>,
}

impl Prune {
    pub fn run(self, progress: Progress) -> Result<Value> {
        let calibration = self.calibration_args.to_calibration(&self.calibration, PRUNE_CALIBRATION_TOKENS);
        let pruning =
            Pruning { ratio: self.ratio, kinds: self.kinds, multiple: self.multiple.get(), calibration };
        self.common.run(FileKind::Model, progress, |source, target, workers, progress| {
            pruning.run(source, target, workers, progress)
        })
    }
}

#[derive(Args)]
#[command(allow_negative_numbers = true)]
pub struct Finetune {
    #[command(flatten)]
    common: CommonArgs,
    /// Text, or JSONL chats. For chats, the loss covers only the assistant's turns
    #[arg(long, value_name = "FILE")]
    data: PathBuf,
    /// How to read the data [default: jsonl for .jsonl, .ndjson and .json, or else text]
    #[arg(long, value_name = "FORMAT", value_parser = one_of(&CorpusFormat::ALL, CorpusFormat::name))]
    data_format: Option<CorpusFormat>,
    /// Distil from this model: learn its predictions at every token of the data
    #[arg(long, value_name = "MODEL")]
    teacher: Option<String>,
    /// LoRA's rank
    #[arg(long, value_name = "N", default_value_t = 16, value_parser = value_parser!(u16).range(1..=512))]
    rank: u16,
    /// LoRA's alpha: the update is scaled by alpha / rank [default: the rank]
    #[arg(long, value_name = "A", value_parser = positive)]
    alpha: Option<f32>,
    /// The peak learning rate, reached after the warm-up
    #[arg(long, value_name = "R", default_value_t = 0.001, value_parser = positive)]
    learning_rate: f32,
    #[arg(long, value_name = "D", default_value_t = 0.01, value_parser = fraction)]
    weight_decay: f64,
    /// Clip the gradient's L2 norm to this
    #[arg(long, value_name = "L", default_value_t = 1.0, value_parser = positive)]
    clip: f32,
    /// Passes over the data
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u16).range(1..=1000))]
    epochs: u16,
    /// Take this many steps, with as many passes as they need
    #[arg(long, value_name = "N", conflicts_with = "epochs", value_parser = value_parser!(u32).range(1..=1_000_000))]
    steps: Option<u32>,
    /// Tokens in each optimiser step
    #[arg(long, value_name = "N", default_value = "1024")]
    batch_tokens: NonZero<usize>,
    /// The most tokens in an example. Text is cut into pieces of this length
    #[arg(long, value_name = "N", default_value_t = 512)]
    context: usize,
    /// Leave out chats that are longer than the context, and list them
    #[arg(long)]
    skip_long: bool,
    /// The fraction of the examples to hold out, up to about 8,000 tokens
    #[arg(long, value_name = "SHARE", default_value_t = 0.05, value_parser = fraction)]
    validation: f64,
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// The adapter's tensor type: f16 or f32
    #[arg(long = "type", value_name = "TYPE", default_value = "f16", ignore_case = true, value_parser = one_of(&[TensorType::F16, TensorType::F32], TensorType::name))]
    kind: TensorType,
    /// The time between checkpoints, which go to OUTPUT.checkpoint
    #[arg(long, value_name = "SECONDS", default_value_t = 60)]
    save_every: u64,
    /// Start again, and replace any checkpoint
    #[arg(long)]
    restart: bool,
}

impl Finetune {
    pub fn run(self, progress: Progress) -> Result<Value> {
        if self.restart {
            self.common
                .force
                .overwrite()
                .check(&checkpoint_path(&self.common.output), FileKind::Checkpoint)?;
        }
        let training = Training {
            data: self.data,
            data_format: self.data_format,
            teacher: self
                .teacher
                .map(|name| SourceModel::open(ModelFiles::find(&name, progress)?))
                .transpose()?,
            rank: self.rank.into(),
            alpha: self.alpha.unwrap_or(self.rank.into()),
            learning_rate: self.learning_rate,
            weight_decay: self.weight_decay as f32,
            max_grad_norm: self.clip,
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
        self.common.run(FileKind::Adapter, progress, |base, target, workers, progress| {
            training.run(base, target, workers, progress)
        })
    }
}

#[derive(Args)]
pub struct Merge {
    #[command(flatten)]
    common: CommonArgs,
    /// A LoRA adapter in GGUF
    adapter: String,
    /// For the matrices that change [default: their own if that is a float, or else f16]
    #[arg(long = "type", value_name = "TYPE", value_parser = tensor_type)]
    kind: Option<TensorType>,
}

impl Merge {
    pub fn run(self, progress: Progress) -> Result<Value> {
        let adapter = ModelFiles::find(&self.adapter, progress)?;
        self.common.run(FileKind::Model, progress, |source, target, workers, progress| {
            merge((source, &adapter), target, self.kind, workers, progress)
        })
    }
}

/// A parser for an enum, given all its values and their names.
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

fn fraction(text: &str) -> std::result::Result<f64, &'static str> {
    Some(finite(text)?)
        .filter(|number| (0.0..1.0).contains(number))
        .ok_or("it must be at least 0, and less than 1")
}
