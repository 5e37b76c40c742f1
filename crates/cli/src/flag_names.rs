//! Rewrites the runtime's errors, which name the npm package's options, in the terms of a command's flags.

use minnow_engine::Error;
use minnow_runtime::option_names::rename_options;

use crate::help;

/// Each applies to the commands that have the flag.
const FLAGS: &[(&str, &str)] = &[
    ("contextLength", "--context"),
    ("maxConcurrent", "--max-concurrent"),
    ("a plain { prompt }", "--raw"),
    ("a chatTemplate", "--chat-template"),
    ("chatTemplate", "--chat-template"),
    ("gpuLayers", "--gpu-layers"),
    ("imageTokens", "--image-tokens"),
    ("kvCache", "--kv-cache"),
    ("maxTokens", "--max-tokens"),
    ("topK", "--top-k"),
    ("topP", "--top-p"),
    ("minP", "--min-p"),
    ("repeatPenalty", "--repeat-penalty"),
    ("toolChoice", "--tool-choice"),
    ("maxToolCalls", "--max-tool-calls"),
    ("tokenHealing", "--token-healing"),
];

/// For values, and for what a command has no flag for.
const PLAIN_WORDS: &[(&str, &str)] = &[
    ("contextLength", "context"),
    ("maxConcurrent", "batch"),
    ("load it with a chatTemplate", "use a model that has one"),
    ("as chatTemplate", "in the model's file"),
    ("is \"webgpu\"", "is \"gpu\""),
    ("pass thinking: true", "pass --thinking true"),
    ("use embed", "use minnow serve"),
    ("use transcribe", "use minnow transcribe"),
    ("use rerank", "use minnow serve"),
    ("logitBias or the vocabulary", "the vocabulary"),
];

/// `subcommand` is the name of the command that failed.
pub fn explain(error: Error, subcommand: &str) -> Error {
    let command = help::command();
    let arguments = command.find_subcommand(subcommand).into_iter().flat_map(|found| found.get_arguments());
    let flags = Vec::from_iter(arguments.filter_map(|argument| argument.get_long()));
    let present = FLAGS.iter().copied().filter(|(_, flag)| flags.contains(&flag.trim_start_matches('-')));
    rename_options(rename_options(error, &Vec::from_iter(present)), PLAIN_WORDS)
}
