//! The command line's arguments, as clap types. Doc comments on their fields are the help text.
//!
//! Options that the npm package also has are validated by the runtime, and their defaults come from it or the engine.

mod measure;
mod model;
mod run;
mod serve;
mod transcribe;
mod values;

use std::path::PathBuf;

use clap::{Args, Parser, Subcommand};
use minnow_engine::{format::TensorType, kv_type::KvCacheType};
use minnow_toolkit::common::overwrite::Overwrite;

pub use self::{measure::*, model::*, run::*, serve::*, transcribe::*, values::*};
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
    /// Answer OpenAI's HTTP requests with one or more models, on loopback
    Serve(Box<Serve>),
    /// Write the speech in an audio file as text or subtitles
    Transcribe(Box<Transcribe>),
    /// Show a model's metadata, its tensor types and the memory it needs
    Inspect {
        #[command(flatten)]
        model: ModelName,
        /// Tokens of context to count [default: what `run` would take]
        #[arg(long, value_name = "N")]
        context: Option<u32>,
        /// The KV cache's element type [default: f16]
        #[arg(long, value_name = "TYPE", value_parser = KvCacheType::NAMES)]
        kv_cache: Option<String>,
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
        /// For SmolVLM, also write its image encoder to this mmproj file
        #[arg(long, value_name = "FILE", conflicts_with = "base")]
        projector: Option<PathBuf>,
        #[command(flatten)]
        force: Force,
    },
    #[cfg(feature = "linalg")]
    #[command(flatten)]
    Adapt(crate::adapt::Command),
    /// Measure perplexity, divergence from a baseline, and answers to your own prompts
    Eval(Box<Eval>),
    /// Measure start-up, prefill, decode and memory
    Bench(Bench),
    /// Compare every back end on this machine with the reference
    Parity(Parity),
    /// Check and time every candidate for each GPU kernel, and keep the fastest for later loads
    Tune(ModelOrShape),
    /// Write the WGSL of every candidate for each GPU kernel. It needs no GPU
    Shaders(Shaders),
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
