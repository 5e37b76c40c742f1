//! The command line's arguments, as clap types. Doc comments on their fields are the help text.
//!
//! Options that the npm package also has are validated by the runtime, and their defaults come from it or the engine.

use std::{fmt::Display, num::NonZero, path::PathBuf};

use clap::{Args, Parser, Subcommand};
use minnow_engine::{Result, format::TensorType, generation::SamplerConfig, kv_type::KvCacheType};
use minnow_native::{Progress, devices::MAX_DEFAULT_THREADS, open::ModelFiles, parity::MAX_TOKENS};
use minnow_runtime::{DEFAULT_CONTEXT, LoadOptions};
use minnow_toolkit::common::overwrite::Overwrite;
use serde_json::{Value, json};

use crate::eval::Eval;

/// Runs, converts and measures small language models.
#[derive(Parser)]
#[command(name = "minnow", version)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    /// Print one JSON object
    #[arg(long, global = true, help_heading = "Output")]
    pub json: bool,
}

#[derive(Subcommand)]
pub enum Command {
    /// Chat with a model, or continue a text
    Run(Box<Run>),
    /// Answer OpenAI's HTTP requests, on loopback
    Serve(Box<Serve>),
    /// Show a model's metadata, its tensor types and the memory it needs
    Inspect {
        #[command(flatten)]
        model: ModelName,
    },
    /// Print the token ids of a text, with no BOS and no special tokens
    Tokenize {
        #[command(flatten)]
        model: ModelName,
        /// The text
        #[arg(long)]
        file: PathBuf,
    },
    /// Write a safetensors checkpoint or a peft adapter (a folder, or hf:owner/repo) as GGUF
    Convert {
        /// A folder, or hf:owner/repo
        checkpoint: String,
        /// The GGUF file to write
        #[arg(short, long)]
        output: PathBuf,
        /// f16, q8_0, q4_0, bf16 or f32 [default: f16, and for a quantised matrix the smallest that holds it]
        #[arg(long = "type", value_name = "TYPE", value_parser = tensor_type)]
        kind: Option<TensorType>,
        /// For an adapter, the checkpoint that it changes [default: the one that it names]
        #[arg(long, value_name = "CHECKPOINT")]
        base: Option<String>,
        #[command(flatten)]
        force: Force,
    },
    #[cfg(feature = "linalg")]
    #[command(flatten)]
    Tune(crate::tune::Command),
    /// Measure perplexity, divergence from a baseline, and answers to your own prompts
    Eval(Box<Eval>),
    /// Measure start-up, prefill, decode and memory
    Bench(Bench),
    /// Compare every back end on this machine with the reference
    Parity(Parity),
    /// Write a model as shards, which download in parallel
    Split {
        #[command(flatten)]
        model: ModelName,
        /// The start of the shards' paths [default: the model's, less .gguf]
        #[arg(short, long, value_name = "PREFIX")]
        output: Option<PathBuf>,
        /// Such as 50M or 1.5G. A larger tensor gets a shard of its own
        #[arg(long, value_name = "N", default_value = "200M", value_parser = byte_count)]
        max_bytes: u64,
        #[command(flatten)]
        force: Force,
    },
    /// Make a key that signs manifests, and print its public half
    Keygen {
        /// The private key's file, which must not exist
        #[arg(short, long, default_value = "minnow-key.pem")]
        output: PathBuf,
    },
    /// Write a signed manifest from a JSON list of releases
    Sign {
        /// A JSON file with the name and the releases
        releases: PathBuf,
        /// A private key. May be repeated
        #[arg(long, value_name = "FILE", required = true)]
        key: Vec<PathBuf>,
        /// [default: manifest.json, beside RELEASES]
        #[arg(short, long)]
        output: Option<PathBuf>,
        /// Higher than that of every earlier manifest [default: the time in seconds]
        #[arg(long, value_name = "N")]
        sequence: Option<u64>,
    },
    /// Print a script that completes commands and flags in a shell
    Completions { shell: clap_complete::Shell },
}

#[derive(Args)]
pub struct ModelName {
    /// A path, a URL, or hf:owner/repo[:QUANT]
    #[arg(value_name = "MODEL")]
    pub name: String,
    /// The SHA-256 that the model's file must have. Give one for each shard
    #[arg(long, value_name = "HEX", value_delimiter = ',', value_parser = digest)]
    pub sha256: Vec<String>,
}

impl ModelName {
    pub fn find(&self, progress: Progress) -> Result<ModelFiles> {
        ModelFiles::find_verified(&self.name, &self.sha256, progress)
    }
}

#[derive(Args, Clone, Copy)]
pub struct Force {
    /// Replace a file even if it is of another kind than the output
    #[arg(long)]
    force: bool,
}

impl Force {
    pub fn overwrite(self) -> Overwrite {
        if self.force { Overwrite::Anything } else { Overwrite::SameKind }
    }
}

#[derive(Args)]
#[command(next_help_heading = "Device")]
pub struct Device {
    /// auto takes a real GPU if there is one [default: cpu, or gpu with --gpu-layers]
    #[arg(long, value_parser = ["cpu", "gpu", "auto"])]
    backend: Option<String>,
    /// Run only the last N layers on the GPU
    #[arg(long, value_name = "N")]
    gpu_layers: Option<u32>,
    #[arg(long, value_name = "N", help = threads_help())]
    threads: Option<u32>,
    /// The KV cache's element type [default: f16]
    #[arg(long, value_name = "TYPE", value_parser = KvCacheType::NAMES)]
    kv_cache: Option<String>,
    /// Keep the weights out of swap
    #[arg(long)]
    pub mlock: bool,
}

impl Device {
    /// The load options that these flags give. `more` is a JSON object of other ones, named as in the npm package.
    pub fn options(&self, mut more: Value) -> Result<LoadOptions> {
        let own = json!({
            "backend": match (self.backend.as_deref(), self.gpu_layers) {
                (Some("gpu"), _) | (None, Some(1..)) => "webgpu",
                (name, _) => name.unwrap_or("cpu"),
            },
            "gpuLayers": self.gpu_layers,
            "threads": self.threads,
            "kvCache": self.kv_cache,
        });
        own.as_object().into_iter().flatten().for_each(|(name, value)| more[name] = value.clone());
        LoadOptions::from_json(&more)
    }
}

#[derive(Args)]
#[command(allow_negative_numbers = true)]
pub struct Run {
    #[command(flatten)]
    pub model: ModelName,
    /// Without it: a chat at a terminal, or else standard input
    pub prompt: Option<String>,
    /// Continue the prompt as it is, with no chat template
    #[arg(long, conflicts_with = "chat_template")]
    pub raw: bool,
    /// The system message
    #[arg(long, conflicts_with = "raw")]
    pub system: Option<String>,
    #[arg(long, value_name = "T", value_parser = finite, help = sampling_help("0 is greedy", SamplerConfig::default().temperature))]
    pub temperature: Option<f64>,
    #[arg(long, value_name = "K", help = sampling_help("Top-k sampling", SamplerConfig::default().top_k))]
    pub top_k: Option<u32>,
    #[arg(long, value_name = "P", value_parser = finite, help = sampling_help("Nucleus sampling", SamplerConfig::default().top_p))]
    pub top_p: Option<f64>,
    #[arg(long, value_name = "P", value_parser = finite)]
    pub min_p: Option<f64>,
    #[arg(long, value_name = "R", value_parser = finite)]
    pub repeat_penalty: Option<f64>,
    #[arg(long)]
    pub seed: Option<i64>,
    /// End the reply before this text. May be repeated
    #[arg(long, value_name = "TEXT")]
    pub stop: Vec<String>,
    /// [default: the rest of the context]
    #[arg(long, value_name = "N")]
    pub max_tokens: Option<u32>,
    /// With --json, report each token's log-probability and N alternatives
    #[arg(long, value_name = "N")]
    pub logprobs: Option<u32>,
    /// A JSON Schema that the answer must fit
    #[arg(long, value_name = "FILE", conflicts_with_all = ["regex", "grammar"])]
    pub schema: Option<PathBuf>,
    /// A regular expression that the whole answer must match
    #[arg(long, conflicts_with = "grammar", allow_hyphen_values = true)]
    pub regex: Option<String>,
    /// A grammar, in Lark's syntax, that the answer must fit
    #[arg(long, value_name = "FILE")]
    pub grammar: Option<PathBuf>,
    /// A JSON list of tools that the model may call
    #[arg(long, value_name = "FILE", conflicts_with = "raw")]
    pub tools: Option<PathBuf>,
    /// auto, none, required, or a tool's name [default: auto]
    #[arg(long, value_name = "CHOICE", requires = "tools")]
    pub tool_choice: Option<String>,
    /// Whether a model that can reason does [default: its template's]
    #[arg(long, value_name = "BOOL", conflicts_with = "raw")]
    pub thinking: Option<bool>,
    /// A LoRA adapter in GGUF
    #[arg(long, value_name = "FILE")]
    pub adapter: Option<String>,
    /// Continue the conversation in this file, and keep its KV cache in FILE.cache
    #[arg(long, value_name = "FILE", conflicts_with = "raw")]
    pub session: Option<PathBuf>,
    /// What a conversation does when the context is full
    #[arg(long, value_parser = ["drop-oldest", "error"], default_value = "drop-oldest")]
    pub overflow: String,
    #[command(flatten)]
    pub load: LoadArgs,
}

/// How a model is loaded to answer requests.
#[derive(Args)]
pub struct LoadArgs {
    /// A Jinja file that replaces the model's chat template
    #[arg(long, value_name = "FILE")]
    pub chat_template: Option<PathBuf>,
    /// For speculative decoding: a smaller draft model, or `lookup` to take draft tokens from the context
    #[arg(long, value_name = "MODEL")]
    pub draft: Option<String>,
    #[arg(long, value_name = "N", help = format!("Tokens of context [default: the model's, up to {DEFAULT_CONTEXT}]"))]
    pub context: Option<u32>,
    #[command(flatten)]
    pub device: Device,
}

#[derive(Args)]
pub struct Serve {
    #[command(flatten)]
    pub model: ModelName,
    /// On 127.0.0.1. With 0, the system chooses
    #[arg(long, value_name = "N", default_value_t = 8000)]
    pub port: u16,
    /// Clients must send this as their bearer token
    #[arg(long, value_name = "KEY", env = "MINNOW_API_KEY", hide_env_values = true)]
    pub api_key: Option<String>,
    /// Let pages of this origin call, or with * any page. May be repeated
    #[arg(long, value_name = "ORIGIN")]
    pub cors: Vec<String>,
    /// The most bytes in a request
    #[arg(long, value_name = "N", default_value = "4M", value_parser = byte_count)]
    pub max_body: u64,
    /// Requests that run at once; others wait
    #[arg(long, value_name = "N", default_value_t = 4)]
    pub max_concurrent: u32,
    /// A LoRA adapter in GGUF, which a request chooses with "adapter": NAME. May be repeated
    #[arg(long, value_name = "NAME=FILE", value_parser = name_and_file)]
    pub adapter: Vec<(String, String)>,
    #[command(flatten)]
    pub load: LoadArgs,
}

#[derive(Args)]
pub struct ModelOrShape {
    /// A path, a URL, or hf:owner/repo[:QUANT]
    #[arg(required_unless_present = "shape", conflicts_with_all = ["shape", "kind"])]
    pub model: Option<String>,
    /// The SHA-256 that the model's file must have. Give one for each shard
    #[arg(long, value_name = "HEX", value_delimiter = ',', value_parser = digest, conflicts_with = "shape")]
    pub sha256: Vec<String>,
    /// Use random weights of a known model's size, such as smollm2-360m
    #[arg(long, value_name = "NAME")]
    pub shape: Option<String>,
    /// The tensor type for --shape
    #[arg(long = "type", value_name = "TYPE", default_value = "q4_0", value_parser = tensor_type)]
    pub kind: TensorType,
}

#[derive(Args)]
pub struct Parity {
    #[command(flatten)]
    pub source: ModelOrShape,
    /// Tokens to compare on
    #[arg(long, value_name = "N", default_value_t = 24, value_parser = clap::value_parser!(u16).range(1..=MAX_TOKENS as i64))]
    pub tokens: u16,
}

#[derive(Args)]
pub struct Bench {
    #[command(flatten)]
    pub source: ModelOrShape,
    /// Prompt lengths
    #[arg(long, value_name = "N,…", value_delimiter = ',', default_value = "512,2048,8192")]
    pub prompt: Vec<NonZero<usize>>,
    /// Tokens to decode after each prompt
    #[arg(long, value_name = "N", default_value = "64")]
    pub tokens: NonZero<usize>,
    /// Runs of each length [default: up to 5, in about 15 seconds]
    #[arg(long, value_name = "N")]
    pub repeats: Option<NonZero<usize>>,
    #[command(flatten)]
    pub device: Device,
}

pub fn threads_help() -> String {
    format!("[default: one for each core, up to {MAX_DEFAULT_THREADS}]")
}

fn sampling_help(meaning: &str, default: impl Display) -> String {
    format!("{meaning} [default: the model's, or {default}]")
}

pub fn tensor_type(name: &str) -> std::result::Result<TensorType, String> {
    let names = || TensorType::ALL.iter().map(|kind| kind.name()).collect::<Vec<_>>().join(", ");
    TensorType::named(name).ok_or_else(|| format!("the types are {}", names()))
}

fn digest(text: &str) -> std::result::Result<String, &'static str> {
    let is_digest = text.len() == 64 && text.bytes().all(|byte| byte.is_ascii_hexdigit());
    is_digest.then(|| text.to_ascii_lowercase()).ok_or("it must be 64 hex digits")
}

fn name_and_file(text: &str) -> std::result::Result<(String, String), &'static str> {
    text.split_once('=').map(|(name, file)| (name.into(), file.into())).ok_or("it must be NAME=FILE")
}

pub fn byte_count(text: &str) -> std::result::Result<u64, &'static str> {
    let upper = text.to_ascii_uppercase();
    let amount = upper.strip_suffix('B').unwrap_or(&upper);
    let scaled = [('K', 1e3), ('M', 1e6), ('G', 1e9)];
    let (number, unit) = scaled
        .iter()
        .find_map(|&(letter, unit)| Some((amount.strip_suffix(letter)?, unit)))
        .unwrap_or((amount, 1.0));
    let bytes = finite(number).ok().map(|number| (number * unit).round()).filter(|bytes| *bytes >= 1.0);
    bytes.map(|bytes| bytes as u64).ok_or("it must be a number of bytes, such as 50000000, 50M or 1.5G")
}

/// Refuses NaN and infinity, which JSON would turn into null, and null means the default.
pub fn finite(text: &str) -> std::result::Result<f64, &'static str> {
    text.parse().ok().filter(|number: &f64| number.is_finite()).ok_or("it must be a finite number")
}
