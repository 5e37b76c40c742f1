//! The release gate: measures a model, its baseline and any others in the same ways, and checks the first against
//! thresholds on pass rate, perplexity and KL divergence.

use std::path::PathBuf;

use minnow_engine::{Result, arch, ensure};
use minnow_native::{
    Progress,
    bench::decode_speed,
    files::{AtomicFile, read_text},
    inspect::refuse_speech_model,
    open::ModelFiles,
    system::lock_memory,
};
use minnow_runtime::LoadOptions;
use serde_json::{Value, json};

use super::{LOGIT_ROWS, evaluate, report::html_report, suite::Suite};

/// The tokens in a chunk, as in llama-perplexity.
pub const DEFAULT_CHUNK_TOKENS: usize = 512;

#[derive(Clone, Copy, Debug, Default)]
pub struct Thresholds {
    pub min_pass: Option<f64>,
    /// How far the pass rate may be below the baseline's.
    pub max_drop: Option<f64>,
    pub max_perplexity: Option<f64>,
    pub max_kld: Option<f64>,
}

pub struct Evaluation {
    pub text: Option<PathBuf>,
    pub max_chunks: usize,
    pub suite: Option<PathBuf>,
    /// For the first model alone.
    pub adapter: Option<String>,
    pub baseline: Option<String>,
    /// More models to show beside it.
    pub others: Vec<String>,
    pub thresholds: Thresholds,
    pub report: Option<PathBuf>,
    pub options: LoadOptions,
    pub locks_memory: bool,
}

struct Candidate<'a> {
    files: &'a ModelFiles,
    adapters: &'a [ModelFiles],
    options: LoadOptions,
}

impl Thresholds {
    /// A message for each threshold that a result misses.
    fn missed(self, result: &Value) -> Vec<String> {
        let number = |value: &Value| value.as_f64().unwrap_or(f64::NAN);
        let rate = number(&result["suite"]["passRate"]);
        let drop = number(&result["baseline"]["suite"]["passRate"]) - rate;
        let limits = [
            ("the pass rate", rate, -1.0, self.min_pass),
            ("the drop from the baseline's pass rate", drop, 1.0, self.max_drop),
            ("the perplexity", number(&result["perplexity"]), 1.0, self.max_perplexity),
            ("the KL divergence", number(&result["kld"]), 1.0, self.max_kld),
        ];
        let miss = |(what, found, sign, limit): (&str, f64, f64, Option<f64>)| {
            // A figure that is exactly at its limit passes, whatever its last bit.
            let limit = limit.filter(|limit| found.is_nan() || sign * (found - limit) > 1e-9)?;
            Some(format!("{what} is {found:.4}, {} {limit}", if sign > 0.0 { "above" } else { "below" }))
        };
        limits.into_iter().filter_map(miss).collect()
    }
}

impl Evaluation {
    /// `sha256` is empty, or has a digest for each of the model's shards.
    pub fn run(&self, model: &str, sha256: &[String], progress: Progress) -> Result<Value> {
        let text = self.text.as_deref().map(read_text);
        let suite = self.suite.as_deref().map(Suite::read);
        let text = text.transpose()?;
        let suite = suite.transpose()?;
        ensure!(text.is_some() || suite.is_some(), InvalidArgument, "give --text, --suite, or both");
        let models = vec![ModelFiles::find_verified(model, sha256, progress)?];
        let mut find = |names: &[String]| {
            names.iter().map(|name| ModelFiles::find(name, progress)).collect::<Result<Vec<_>>>()
        };
        let others = find(&self.others)?;
        let adapters = find(self.adapter.as_slice())?;
        let baselines = find(self.baseline.as_slice())?;
        for files in [&models, &others, &baselines].into_iter().flatten() {
            let spec = arch::describe(&files.header()?).map_err(|error| error.within(files.name()))?;
            refuse_speech_model(files, &spec)?;
        }
        let inputs =
            [&models, &others, &adapters, &baselines].into_iter().flatten().flat_map(|files| &files.paths);
        let report = self
            .report
            .as_ref()
            .map(|path| AtomicFile::create_from(path, inputs.chain(&self.text).chain(&self.suite)));
        let report = report.transpose()?;

        let options = LoadOptions { max_concurrent: Some(1), ..self.options.clone() };
        // The baseline keeps the default KV cache type, so that a quantized KV cache counts as part of the
        // difference.
        let baseline_options = LoadOptions { cache_type: Default::default(), ..options.clone() };
        let baseline =
            baselines.first().map(|files| Candidate { files, adapters: &[], options: baseline_options });
        let mut measure = |files, adapters: &[ModelFiles]| {
            let names = adapters.iter().map(|files| files.name().into()).collect();
            let candidate =
                Candidate { files, adapters, options: LoadOptions { adapters: names, ..options.clone() } };
            let mut result = self.measure_size_and_suite(&candidate, suite.as_ref(), progress)?;
            text.iter().try_for_each(|text| {
                self.measure_perplexity(&candidate, baseline.as_ref(), text, &mut result, progress)
            })?;
            Ok(result)
        };
        let mut result = measure(&models[0], &adapters)?;
        if !others.is_empty() {
            result["others"] = others.iter().map(|files| measure(files, &[])).collect::<Result<_>>()?;
        }
        if let Some(baseline) = &baseline {
            let mut own = self.measure_size_and_suite(baseline, suite.as_ref(), progress)?;
            if text.is_some() {
                own["perplexity"] = result["baselinePerplexity"].clone();
                own["kld"] = 0.into();
                own["sameTop"] = 1.into();
            }
            result["baseline"] = own;
        }
        result["missed"] = self.thresholds.missed(&result).into();
        if let Some(mut report) = report {
            report.write(html_report(&result).as_bytes())?;
            report.finish()?;
        }
        Ok(result)
    }

    fn open(&self, candidate: &Candidate, options: &LoadOptions) -> Result<minnow_runtime::Model> {
        let model = candidate.files.open(options, None, candidate.adapters)?;
        if self.locks_memory { lock_memory().map(|()| model) } else { Ok(model) }
    }

    /// A model's size, its decode speed if there is to be a report, and its results on the suite.
    fn measure_size_and_suite(
        &self,
        candidate: &Candidate,
        suite: Option<&Suite>,
        progress: Progress,
    ) -> Result<Value> {
        let files = || [candidate.files].into_iter().chain(candidate.adapters);
        let name = files().map(ModelFiles::name).collect::<Vec<_>>().join(" + ");
        let mut result = json!({ "model": name, "bytes": files().map(ModelFiles::bytes).sum::<u64>() });
        if suite.is_none() && self.report.is_none() {
            return Ok(result);
        }
        let mut model = self.open(candidate, &candidate.options)?;
        if self.report.is_some() {
            result["decodeTokensPerSecond"] = decode_speed(&mut model)?.into();
        }
        if let Some(suite) = suite {
            result["suite"] = suite.run(&mut model, progress)?;
        }
        Ok(result)
    }

    fn measure_perplexity(
        &self,
        candidate: &Candidate,
        baseline: Option<&Candidate>,
        text: &str,
        result: &mut Value,
        progress: Progress,
    ) -> Result<()> {
        let open = |candidate: &Candidate| {
            let context_length = candidate.options.context_length.or(Some(DEFAULT_CHUNK_TOKENS));
            self.open(
                candidate,
                &LoadOptions { context_length, outputs: Some(LOGIT_ROWS), ..candidate.options.clone() },
            )
        };
        let mut model = open(candidate)?;
        let mut baseline = baseline.map(open).transpose()?;
        let baseline = baseline.as_mut().map(|model| &mut model.loaded);
        let scores = evaluate(&mut model.loaded, baseline, text, self.max_chunks, progress)?;
        result["perplexity"] = scores.perplexity.into();
        result["chunks"] = scores.chunks.into();
        result["scoredTokens"] = scores.scored_tokens.into();
        if let Some(comparison) = scores.comparison {
            result["baselinePerplexity"] = comparison.baseline_perplexity.into();
            result["kld"] = comparison.kld.into();
            result["sameTop"] = comparison.same_top.into();
        }
        Ok(())
    }
}
