//! The `minnow` command. Results go to standard output, and progress to standard error.

mod args;
mod eval;
mod help;
mod report;
mod run;
mod serve;
mod terminal;
mod tune;

use std::{num::NonZero, path::Path, process::ExitCode};

use clap::FromArgMatches;
use minnow_engine::{Result, ensure, error, format::TensorType, tokenizer::Tokenizer};
use minnow_runtime::LoadOptions;
use minnow_toolkit::{
    Progress,
    bench::{Benchmark, synthetic_model},
    convert::{convert_with_base, import_summary, output_kind},
    devices::{open_gpu, thread_count},
    files::{Output, abandon_outputs_and_exit, read_text},
    inspect::{inspect, tensor_types},
    keys::SigningKey,
    manifest::sign,
    open::ModelFiles,
    parity::parity,
    split::split,
};
use serde_json::{Value, json};

use crate::{
    args::{Cli, Command},
    terminal::{ProgressBars, print},
};

fn main() -> ExitCode {
    let cli = Cli::from_arg_matches(&help::command().get_matches()).unwrap_or_else(|error| error.exit());
    // Without a handler the command still works; an interrupt only leaves a hidden partial file.
    drop(ctrlc::set_handler(|| abandon_outputs_and_exit(130)));
    match execute(cli) {
        Ok(status) => status,
        Err(error) => {
            eprintln!("minnow: {error} [{}]", error.code.as_str());
            ExitCode::FAILURE
        }
    }
}

fn execute(Cli { command, json }: Cli) -> Result<ExitCode> {
    let mut bars = ProgressBars::default();
    let progress: Progress = &mut |label, done, total| bars.update(label, done, total);
    let (result, describe): (Value, fn(&Value) -> String) = match command {
        Command::Run(args) => {
            let chat = run::Chat::open(*args, progress)?;
            drop(bars);
            return chat.run(json).map(|()| ExitCode::SUCCESS);
        }
        Command::Serve(args) => {
            let server = serve::Server::open(*args, progress)?;
            drop(bars);
            return server.run(json).map(|()| ExitCode::SUCCESS);
        }
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut help::command(), "minnow", &mut script);
            return print(&String::from_utf8_lossy(&script)).map(|()| ExitCode::SUCCESS);
        }
        Command::Inspect { model } => (inspect(&model.find(progress)?)?, report::inspection),
        Command::Tokenize { model, file } => {
            let text = read_text(&file)?;
            let tokenizer = Tokenizer::new(&model.find(progress)?.header()?.metadata)?;
            (json!({ "tokens": tokenizer.encode(&text, false) }), report::tokens)
        }
        Command::Convert { checkpoint, output, kind, base, force } => {
            if force.overwrite().applies_to(&output) {
                force.overwrite().check(&output, output_kind(&checkpoint, progress)?)?;
            }
            let header = convert_with_base(&checkpoint, base.as_deref(), &output, kind, progress)?;
            let mut result = written(&output);
            result["type"] = kind.unwrap_or(TensorType::F16).name().into();
            result["parameters"] = header.parameters().into();
            if let Some(summary) = import_summary(&header) {
                (result["import"], result["tensorTypes"]) = (summary, json!(tensor_types(&header)));
            }
            (result, report::import)
        }
        Command::Quantize(args) => (args.run(progress)?, report::quantization),
        Command::Prune(args) => (args.run(progress)?, report::pruning),
        Command::Finetune(args) => (args.run(progress)?, report::training),
        Command::Merge(args) => (args.run(progress)?, report::conversion),
        Command::Eval(args) => (args.run(progress)?, report::scores),
        Command::Bench(args) => (bench(&args, progress)?, report::benchmark),
        Command::Parity(args) => {
            let (files, _temporary) = find_or_make(&args.subject, progress)?;
            let threads = thread_count(&LoadOptions::default());
            (parity(&files, open_gpu(true), args.tokens.into(), threads, progress)?, report::parity)
        }
        Command::Split { model, output, max_bytes, force } => {
            let files = model.find(progress)?;
            let prefix = output.or_else(|| files.prefix());
            let prefix = prefix.ok_or_else(|| error!(InvalidArgument, "name the shards with --output"))?;
            let paths = split(&files, &prefix, max_bytes, force.overwrite(), progress)?;
            (json!({ "shards": paths.iter().map(|path| written(path)).collect::<Vec<_>>() }), report::shards)
        }
        Command::Keygen { output } => {
            let key = SigningKey::generate(&output)?.public_hex();
            (json!({ "path": output.to_string_lossy(), "publicKey": key }), report::key)
        }
        Command::Sign { releases, key, output, sequence } => {
            let keys: Vec<_> = key.iter().map(|path| SigningKey::read(path)).collect::<Result<_>>()?;
            let output = output.unwrap_or_else(|| releases.with_file_name("manifest.json"));
            let manifest = sign(&releases, &output, &keys, sequence, progress)?;
            (json!({ "path": output.to_string_lossy(), "manifest": manifest }), report::manifest)
        }
    };
    drop(bars);
    print(&format!("{}\n", if json { result.to_string() } else { describe(&result) }))?;
    ensure!(result["passed"] != false, Internal, "a back end does not match the reference");
    Ok(if result["missed"].get(0).is_some() { eval::MISSED.into() } else { ExitCode::SUCCESS })
}

fn written(path: &Path) -> Value {
    json!({ "path": path.to_string_lossy(), "bytes": std::fs::metadata(path).map_or(0, |file| file.len()) })
}

/// A file of random weights lasts as long as the second value.
fn find_or_make(args: &args::ModelOrShape, progress: Progress) -> Result<(ModelFiles, Option<Output>)> {
    let mut synthetic = args.shape.as_ref().map(|shape| synthetic_model(shape, args.kind)).transpose()?;
    let name = match &mut synthetic {
        Some(file) => file.flushed_path()?.to_string_lossy().into_owned(),
        None => args.model.clone().unwrap_or_default(),
    };
    Ok((ModelFiles::find_verified(&name, &args.sha256, progress)?, synthetic))
}

fn bench(args: &args::Bench, progress: Progress) -> Result<Value> {
    let options = args.device.options(json!({}))?;
    let (files, _temporary) = find_or_make(&args.subject, progress)?;
    let benchmark = Benchmark {
        prompts: args.prompt.iter().copied().map(NonZero::get).collect(),
        tokens: args.tokens.get(),
        repeats: args.repeats.map(NonZero::get),
        lock_memory: args.device.mlock,
    };
    benchmark.run(&files, &options, progress)
}
