//! The flags of `minnow run`.

use std::{fmt::Display, path::PathBuf};

use clap::Args;
use minnow_engine::generation::SamplerConfig;

use super::{LoadArgs, ModelName, finite};

#[derive(Args)]
#[command(allow_negative_numbers = true)]
pub struct Run {
    #[command(flatten)]
    pub model: ModelName,
    /// Without it: a chat at a terminal, or else standard input
    pub prompt: Option<String>,
    /// A picture to show with the first message. May be repeated. An hf: model finds its own --projector
    #[arg(long, value_name = "FILE", conflicts_with_all = ["raw", "continues"])]
    pub image: Vec<PathBuf>,
    /// The most tokens for one picture [default: what suits the back end]
    #[arg(long, value_name = "N")]
    pub image_tokens: Option<u32>,
    /// Continue the prompt as it is, with no chat template
    #[arg(long, conflicts_with = "chat_template")]
    pub raw: bool,
    /// With --raw, the text after the gap to fill in, for a code model
    #[arg(long, value_name = "TEXT", requires = "raw", allow_hyphen_values = true)]
    pub suffix: Option<String>,
    /// Start the reply with this text, and print what follows it
    #[arg(long, value_name = "TEXT", conflicts_with = "raw", allow_hyphen_values = true)]
    pub prefill: Option<String>,
    /// Continue the session's last reply
    #[arg(long = "continue", requires = "session", conflicts_with_all = ["prompt", "prefill"])]
    pub continues: bool,
    /// Let the raw prompt or the prefill end inside a word
    #[arg(long)]
    pub token_healing: bool,
    /// Print each label's probability in place of a reply. Repeat it for each label
    #[arg(long, value_name = "TEXT", group = "no_reply", allow_hyphen_values = true)]
    pub label: Vec<String>,
    /// Print this continuation's log-probability in place of a reply. May be repeated
    #[arg(long, value_name = "TEXT", group = "no_reply", allow_hyphen_values = true)]
    pub score: Vec<String>,
    /// Print the text that the chat template makes, in place of a reply
    #[arg(long, group = "no_reply")]
    pub render_prompt: bool,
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
    /// Keep the schema out of the prompt
    #[arg(long, requires = "schema")]
    pub no_show_schema: bool,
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
    /// End the reply after this many calls
    #[arg(long, value_name = "N", requires = "tools")]
    pub max_tool_calls: Option<u32>,
    /// Whether a model that can reason does [default: its template's]
    #[arg(long, value_name = "BOOL", conflicts_with = "raw")]
    pub thinking: Option<bool>,
    /// A LoRA adapter in GGUF
    #[arg(long, value_name = "FILE")]
    pub adapter: Option<String>,
    /// Continue the conversation in this file, and keep its KV cache in FILE.cache
    #[arg(long, value_name = "FILE", conflicts_with = "raw")]
    pub session: Option<PathBuf>,
    /// What to do with a conversation or a raw prompt that does not fit the context [default: drop-oldest,
    /// or with --raw error]
    #[arg(long, value_parser = ["drop-oldest", "error"])]
    pub overflow: Option<String>,
    #[command(flatten)]
    pub load: LoadArgs,
}

fn sampling_help(meaning: &str, default: impl Display) -> String {
    format!("{meaning} [default: the model's, or {default}]")
}
