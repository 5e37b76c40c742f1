//! Adds examples to the command line's help.

use clap::{Command, CommandFactory};

use crate::args::Cli;

/// Each starts with its subcommand. The first `IN_MAIN_HELP` also appear in the main help.
const EXAMPLES: &[&str] = &[
    "run hf:HuggingFaceTB/SmolLM2-360M-Instruct-GGUF:Q8_0 'Why is the sky blue?'",
    "serve model.gguf --port 8000",
    "convert hf:HuggingFaceTB/SmolLM2-360M-Instruct -o model.gguf --type q8_0",
    "run model.gguf --session chat.json",
    "run model.gguf 'Name a city' --schema city.json --json",
    "serve model.gguf --api-key secret --cors http://localhost:5173",
    "serve chat.gguf embedder.gguf --allow-host host.docker.internal",
    "transcribe hf:ggerganov/whisper.cpp:base-q8_0 talk.mp3 --format srt > talk.srt",
    "transcribe whisper-base.gguf interview.wav --language de --translate",
    "convert peft-folder -o adapter.gguf",
    "inspect model.gguf",
    "tokenize model.gguf --file text.txt",
    "eval model-q4_0.gguf --text wiki.txt --chunks 8 --baseline model-f16.gguf",
    "eval model.gguf --suite suite.jsonl --min-pass 0.8 --report report.html",
    "quantize model-f16.gguf -o model.gguf --type q4_0 --calibration chats.jsonl",
    "quantize model-f16.gguf -o model.gguf --max-bytes 100M --calibration text.txt",
    "prune model-f16.gguf -o pruned.gguf --ratio 0.2 --calibration text.txt",
    "finetune model.gguf -o adapter.gguf --data chats.jsonl --epochs 2",
    "finetune pruned.gguf -o repair.gguf --data text.txt --teacher model-f16.gguf",
    "merge pruned.gguf repair.gguf -o repaired.gguf",
    "bench model.gguf --prompt 512,2048",
    "bench --shape llama-3.2-1b --type q4_0 --backend gpu",
    "parity model.gguf",
    "tune model.gguf",
    "shaders --shape llama-3.2-1b --type q4_k -o shaders",
    "split model.gguf -o site/model --max-bytes 100M",
    "keygen -o key.pem",
    "sign site/releases.json --key key.pem",
    "completions bash > ~/.local/share/bash-completion/completions/minnow",
    "completions fish > ~/.config/fish/completions/minnow.fish",
];
const IN_MAIN_HELP: usize = 3;

fn with_examples<'a>(command: Command, examples: impl Iterator<Item = &'a &'static str>) -> Command {
    let lines: String = examples.map(|example| format!("\n  minnow {example}")).collect();
    command.after_help(format!("Examples:{lines}"))
}

pub fn command() -> Command {
    with_examples(Cli::command(), EXAMPLES.iter().take(IN_MAIN_HELP)).mut_subcommands(|subcommand| {
        let start = format!("{} ", subcommand.get_name());
        with_examples(subcommand, EXAMPLES.iter().filter(|example| example.starts_with(&start)))
    })
}

// Some examples are of commands that only exist with `linalg`.
#[cfg(test)]
#[cfg(feature = "linalg")]
mod tests {
    use super::*;

    #[test]
    fn every_subcommand_has_an_example_and_every_example_parses() {
        for subcommand in command().get_subcommands() {
            assert!(subcommand.get_after_help().unwrap().to_string().contains("minnow "), "{subcommand}");
        }
        for example in EXAMPLES {
            let parts = example.split(" > ").next().unwrap().split('\'').enumerate();
            let words =
                parts.flat_map(
                    |(at, part)| if at % 2 == 1 { vec![part] } else { part.split_whitespace().collect() },
                );
            command().try_get_matches_from(["minnow"].into_iter().chain(words)).expect(example);
        }
    }
}
