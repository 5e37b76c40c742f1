//! The flags of `minnow bench`, `parity`, `tune` and `shaders`.

use std::{num::NonZero, path::PathBuf};

use clap::Args;
use minnow_engine::format::TensorType;
use minnow_native::parity::MAX_TOKENS;

use super::{Device, digest, tensor_type};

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
pub struct Shaders {
    #[command(flatten)]
    pub source: ModelOrShape,
    /// The folder to write them in
    #[arg(short, long, value_name = "FOLDER")]
    pub output: PathBuf,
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
