//! The flags of `minnow serve`.

use clap::Args;

use super::{LoadArgs, ModelName, byte_count};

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

fn name_and_file(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(name, file)| (name.into(), file.into())).ok_or("it must be NAME=FILE")
}
