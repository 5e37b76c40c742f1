//! `minnow eval`: its arguments, which become a toolkit [`Evaluation`].

use std::{num::NonZero, path::PathBuf};

use clap::{ArgGroup, Args};
use minnow_engine::Result;
use minnow_native::Progress;
use minnow_runtime::DEFAULT_CONTEXT;
use minnow_toolkit::{
    common::overwrite::FileKind,
    eval::{DEFAULT_CHUNK_TOKENS, Evaluation, Thresholds},
};
use serde_json::{Value, json};

use crate::args::{Device, Force, ModelName, finite};

/// The exit status when a threshold is missed, so that a script can tell that from an error.
pub const THRESHOLD_MISSED: u8 = 3;

#[derive(Args)]
#[command(group(ArgGroup::new("work").args(["text", "suite"]).required(true).multiple(true)))]
pub struct Eval {
    #[command(flatten)]
    model: ModelName,
    /// The text to score
    #[arg(long, value_name = "FILE")]
    text: Option<PathBuf>,
    /// JSONL prompts, each with checks on its answer
    #[arg(long, value_name = "FILE")]
    suite: Option<PathBuf>,
    #[arg(
        long,
        value_name = "N",
        help = format!(
            "Tokens in a chunk of text [default: {DEFAULT_CHUNK_TOKENS}], \
             and of context for the suite [default: up to {DEFAULT_CONTEXT}]"
        )
    )]
    context: Option<u32>,
    /// Score only the first N chunks
    #[arg(long, value_name = "N", requires = "text")]
    chunks: Option<NonZero<usize>>,
    /// A LoRA adapter in GGUF, for MODEL
    #[arg(long, value_name = "FILE")]
    adapter: Option<String>,
    /// A model to compare with, usually the unquantised one
    #[arg(long, value_name = "MODEL")]
    baseline: Option<String>,
    /// Measure this model too. May be repeated
    #[arg(long, value_name = "MODEL")]
    compare: Vec<String>,
    /// Write an HTML page that plots size, quality and speed
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,
    #[command(flatten)]
    force: Force,
    #[command(flatten)]
    thresholds: ThresholdArgs,
    #[command(flatten)]
    device: Device,
}

#[derive(Args)]
#[command(next_help_heading = "Thresholds (a miss gives the exit status 3)")]
struct ThresholdArgs {
    /// The lowest pass rate of the suite, from 0 to 1
    #[arg(long, value_name = "SHARE", requires = "suite", value_parser = rate)]
    min_pass: Option<f64>,
    /// How far the pass rate may be below the baseline's
    #[arg(long, value_name = "SHARE", requires_all = ["suite", "baseline"], value_parser = rate)]
    max_drop: Option<f64>,
    #[arg(long, value_name = "P", requires = "text", value_parser = finite)]
    max_perplexity: Option<f64>,
    /// The most KL divergence from the baseline, in nats
    #[arg(long, value_name = "K", requires_all = ["text", "baseline"], value_parser = finite)]
    max_kld: Option<f64>,
}

impl Eval {
    pub fn run(self, progress: Progress) -> Result<Value> {
        self.report.iter().try_for_each(|path| self.force.overwrite().check(path, FileKind::Report))?;
        let ThresholdArgs { min_pass, max_drop, max_perplexity, max_kld } = self.thresholds;
        let evaluation = Evaluation {
            text: self.text,
            max_chunks: self.chunks.map_or(usize::MAX, NonZero::get),
            suite: self.suite,
            adapter: self.adapter,
            baseline: self.baseline,
            others: self.compare,
            thresholds: Thresholds { min_pass, max_drop, max_perplexity, max_kld },
            report: self.report,
            options: self.device.options(json!({ "contextLength": self.context }))?,
            locks_memory: self.device.mlock,
        };
        evaluation.run(&self.model.name, &self.model.sha256, progress)
    }
}

fn rate(text: &str) -> std::result::Result<f64, &'static str> {
    Some(finite(text)?).filter(|rate| (0.0..=1.0).contains(rate)).ok_or("it must be from 0 to 1, such as 0.8")
}
