//! Flags that name a model and say how to load it, which several commands share.

use std::path::PathBuf;

use clap::Args;
use minnow_engine::{Result, kv_type::KvCacheType};
use minnow_native::{Progress, devices::MAX_DEFAULT_THREADS, open::ModelFiles};
use minnow_runtime::{DEFAULT_CONTEXT, LoadOptions};
use serde_json::{Value, json};

use super::digest;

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

/// How a model is loaded to answer requests.
#[derive(Args)]
pub struct LoadArgs {
    /// A Jinja file that replaces the model's chat template
    #[arg(long, value_name = "FILE")]
    pub chat_template: Option<PathBuf>,
    /// For speculative decoding: a smaller draft model, `lookup` to take draft tokens from the context (the default
    /// on the CPU), or `none`
    #[arg(long, value_name = "MODEL")]
    pub draft: Option<String>,
    /// A vision model's mmproj file, which lets it take pictures: a path, a URL, or hf:owner/repo
    #[arg(long, value_name = "FILE")]
    pub projector: Option<String>,
    #[arg(long, value_name = "N", help = format!("Tokens of context [default: the model's, up to {DEFAULT_CONTEXT}, as memory allows]"))]
    pub context: Option<u32>,
    #[command(flatten)]
    pub device: Device,
}

#[derive(Args, Clone)]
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
        // Native kernels are fast enough that unpacking the weights for each chunk would show.
        Ok(LoadOptions { cpu_prefill_rows: Some(128), ..LoadOptions::from_json(&more)? })
    }
}

pub fn threads_help() -> String {
    format!("[default: one for each core, up to {MAX_DEFAULT_THREADS}]")
}
