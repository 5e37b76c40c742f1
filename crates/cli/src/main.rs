//! The `minnow` command. It parses arguments and prints results; `minnow-native` and `minnow-toolkit` do the work.
//! Results go to standard output, and progress to standard error.

#[cfg(feature = "linalg")]
mod adapt;
mod args;
mod eval;
mod flag_names;
mod gpu_report;
mod help;
mod load;
mod report;
mod run;
mod serve;
mod terminal;
mod transcribe;

use std::{num::NonZero, path::Path, process::ExitCode};

use clap::FromArgMatches;
use minnow_engine::{Result, ensure, error, format::TensorType, gguf::Header, tokenizer::Tokenizer};
use minnow_native::{
    Progress,
    bench::{Benchmark, synthetic_header, synthetic_model},
    devices::{thread_count, tune, write_shaders},
    files::{AtomicFile, read_text, remove_partial_files_and_exit},
    inspect::{inspect, tensor_types},
    open::ModelFiles,
    parity::parity,
};
use minnow_runtime::LoadOptions;
use minnow_toolkit::{
    common::overwrite::FileKind,
    convert::{ProjectorConversion, convert_with_base, import_summary, output_kind},
    publish::{keys::SigningKey, manifest::sign, split::split},
};
use serde_json::{Value, json};

use crate::{
    args::{Cli, Command},
    terminal::{ProgressBars, print},
};

/// Turns a command's JSON result into text.
type Formatter = fn(&Value) -> String;

fn main() -> ExitCode {
    let matches = help::command().get_matches();
    let cli = Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    // Without a handler the command still works; an interrupt only leaves a hidden partial file.
    drop(ctrlc::set_handler(|| remove_partial_files_and_exit(130)));
    match execute(cli) {
        Ok(status) => status,
        Err(error) => {
            let error = flag_names::explain(error, matches.subcommand_name().unwrap_or_default());
            eprintln!("minnow: {error} [{}]", error.code.as_str());
            ExitCode::FAILURE
        }
    }
}

fn execute(Cli { command, json }: Cli) -> Result<ExitCode> {
    let mut bars = ProgressBars::default();
    let progress: Progress = &mut |label, done, total| bars.update(label, done, total);
    let (result, to_text): (Value, Formatter) = match command {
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
        Command::Transcribe(args) => return transcribe::run(*args, json).map(|()| ExitCode::SUCCESS),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut help::command(), "minnow", &mut script);
            return print(&String::from_utf8_lossy(&script)).map(|()| ExitCode::SUCCESS);
        }
        Command::Inspect { model, context, kv_cache } => {
            let options = json!({ "backend": "cpu", "contextLength": context, "kvCache": kv_cache });
            let options = LoadOptions::from_json(&options)?;
            (inspect(&model.find(progress)?, &options)?, report::inspection)
        }
        Command::Tokenize { model, file } => {
            let text = read_text(&file)?;
            let tokenizer = Tokenizer::new(&model.find(progress)?.header()?.metadata)?;
            (json!({ "tokens": tokenizer.encode(&text, false) }), report::tokens)
        }
        Command::Convert { checkpoint, output, kind, base, projector, force } => {
            if force.overwrite().applies_to(&output) {
                force.overwrite().check(&output, output_kind(&checkpoint, progress)?)?;
            }
            let mut conversion = None;
            if let Some(path) = &projector {
                let [path_in_full, output_in_full] =
                    [path, &output].map(|path| std::path::absolute(path).ok());
                ensure!(
                    path_in_full != output_in_full,
                    InvalidArgument,
                    "--projector must name another file than --output"
                );
                force.overwrite().check(path, FileKind::Projector)?;
                conversion = Some(ProjectorConversion::new(
                    &checkpoint,
                    path,
                    kind.unwrap_or(TensorType::F16),
                    progress,
                )?);
            }
            let header = convert_with_base(&checkpoint, base.as_deref(), &output, kind, progress)?;
            let mut result = written(&output);
            if let Some((conversion, path)) = conversion.zip(projector) {
                conversion.write(progress)?;
                result["projector"] = written(&path);
            }
            result["type"] = kind.unwrap_or(TensorType::F16).name().into();
            result["parameters"] = header.parameters().into();
            if let Some(summary) = import_summary(&header) {
                result["import"] = summary;
                result["tensorTypes"] = json!(tensor_types(&header));
            }
            (result, report::conversion)
        }
        #[cfg(feature = "linalg")]
        Command::Adapt(command) => command.run(progress)?,
        Command::Eval(args) => (args.run(progress)?, report::scores),
        Command::Bench(args) => (bench(&args, progress)?, report::benchmark),
        Command::Parity(args) => {
            let (files, _temporary) = find_or_synthesize(&args.source, progress)?;
            let threads = thread_count(&LoadOptions::default());
            (parity(&files, args.tokens.into(), threads, progress)?, report::parity)
        }
        Command::Tune(source) => (tune(&header_of(&source, progress)?)?, gpu_report::tuning),
        Command::Shaders(args) => {
            (write_shaders(&header_of(&args.source, progress)?, &args.output)?, gpu_report::shaders)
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
    print(&format!("{}\n", if json { result.to_string() } else { to_text(&result) }))?;
    ensure!(result["passed"] != false, Internal, "a back end does not match the reference");
    Ok(if result["missed"].get(0).is_some() { eval::THRESHOLD_MISSED.into() } else { ExitCode::SUCCESS })
}

/// The part of a result that describes an output file.
fn written(path: &Path) -> Value {
    json!({ "path": path.to_string_lossy(), "bytes": std::fs::metadata(path).map_or(0, |file| file.len()) })
}

/// Finds the named model, or writes one with random weights for `--shape`. Dropping the second value deletes that file.
fn find_or_synthesize(
    args: &args::ModelOrShape,
    progress: Progress,
) -> Result<(ModelFiles, Option<AtomicFile>)> {
    let mut synthetic =
        args.shape.as_ref().map(|shape| synthetic_model(shape, args.kind, progress)).transpose()?;
    let name = match &mut synthetic {
        Some(file) => file.flushed_path()?.to_string_lossy().into_owned(),
        None => args.model.clone().unwrap_or_default(),
    };
    Ok((ModelFiles::find_verified(&name, &args.sha256, progress)?, synthetic))
}

/// The header of the named model, or of one with the dimensions of `--shape`.
fn header_of(args: &args::ModelOrShape, progress: Progress) -> Result<Header> {
    match &args.shape {
        Some(shape) => synthetic_header(shape, args.kind),
        None => find_or_synthesize(args, progress)?.0.header(),
    }
}

fn bench(args: &args::Bench, progress: Progress) -> Result<Value> {
    let options = args.device.options(json!({}))?;
    let (files, _temporary) = find_or_synthesize(&args.source, progress)?;
    let benchmark = Benchmark {
        prompts: args.prompt.iter().copied().map(NonZero::get).collect(),
        tokens: args.tokens.get(),
        repeats: args.repeats.map(NonZero::get),
        lock_memory: args.device.mlock,
    };
    benchmark.run(&files, &options, progress)
}
