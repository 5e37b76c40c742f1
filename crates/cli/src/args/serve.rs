//! The flags of `minnow serve`.

use std::net::Ipv6Addr;

use clap::{Args, builder::NonEmptyStringValueParser};

use super::{LoadArgs, byte_count, digest};

/// One for each shard of a model.
type Digests = Vec<String>;

#[derive(Args)]
pub struct Serve {
    /// Paths, URLs, or hf:owner/repo[:QUANT]. --context is for the chat models, and --draft, --chat-template and
    /// --adapter for the first of those
    #[arg(value_name = "MODEL", required = true)]
    pub models: Vec<String>,
    /// What requests call a model. Give it once for each, in order [default: the file's name, less .gguf]
    #[arg(long, value_parser = NonEmptyStringValueParser::new())]
    pub name: Vec<String>,
    /// The SHA-256 that a model's file must have, with commas between its shards'. Give it once for each model
    #[arg(long, value_name = "HEX", value_parser = digests)]
    pub sha256: Vec<Digests>,
    /// On 127.0.0.1. With 0, the system chooses
    #[arg(long, value_name = "N", default_value_t = 8000)]
    pub port: u16,
    /// Clients must send this as their bearer token
    #[arg(long, value_name = "KEY", env = "MINNOW_API_KEY", hide_env_values = true)]
    pub api_key: Option<String>,
    /// Let pages of this origin call, or with * any page. May be repeated
    #[arg(long, value_name = "ORIGIN")]
    pub cors: Vec<String>,
    /// Also answer requests for this host name, such as host.docker.internal. May be repeated
    #[arg(long, value_name = "NAME", value_parser = host_name)]
    pub allow_host: Vec<String>,
    /// The most bytes in a request, such as 50M [default: 4M, or 32M with a projector; 100M for audio]
    #[arg(long, value_name = "N", value_parser = byte_count)]
    pub max_body: Option<u64>,
    /// Requests that run at once in each model; others wait
    #[arg(long, value_name = "N", default_value_t = 4)]
    pub max_concurrent: u32,
    /// A LoRA adapter in GGUF, which a request chooses with "adapter": NAME. May be repeated
    #[arg(long, value_name = "NAME=FILE", value_parser = name_and_file)]
    pub adapter: Vec<(String, String)>,
    #[command(flatten)]
    pub load: LoadArgs,
}

fn name_and_file(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(name, file)| (name.into(), file.into())).ok_or("it must be NAME=FILE")
}

fn digests(text: &str) -> Result<Digests, &'static str> {
    text.split(',').map(digest).collect()
}

/// There are no wildcards, since any page could then reach the server by DNS rebinding.
fn host_name(text: &str) -> Result<String, &'static str> {
    let is_name =
        !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte));
    let address = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']'));
    (is_name || address.is_some_and(|address| address.parse::<Ipv6Addr>().is_ok()))
        .then(|| text.into())
        .ok_or("it must be one host name or address, with no scheme, port or wildcard")
}
