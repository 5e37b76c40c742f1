//! Measures some models in the same ways, and holds the first to its thresholds.

use std::path::PathBuf;

use minnow_engine::{Result, ensure};
use minnow_runtime::LoadOptions;
use serde_json::{Value, json};

use super::{ROWS, evaluate, page::page, suite::Suite};
use crate::{
    Progress,
    bench::decode_speed,
    files::{Output, read_text},
    open::ModelFiles,
    system::lock_memory,
};

/// llama-perplexity's.
const USUAL_CHUNK: usize = 512;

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

struct Subject<'a> {
    files: &'a ModelFiles,
    adapters: &'a [ModelFiles],
    options: LoadOptions,
}

impl Thresholds {
    /// What a result misses, in words.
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
        let (text, suite) = (self.text.as_deref().map(read_text), self.suite.as_deref().map(Suite::read));
        let (text, suite) = (text.transpose()?, suite.transpose()?);
        ensure!(text.is_some() || suite.is_some(), InvalidArgument, "give --text, --suite, or both");
        let models = vec![ModelFiles::find_verified(model, sha256, progress)?];
        let mut find = |names: &[String]| {
            names.iter().map(|name| ModelFiles::find(name, progress)).collect::<Result<Vec<_>>>()
        };
        let others = find(&self.others)?;
        let (adapters, baselines) = (find(self.adapter.as_slice())?, find(self.baseline.as_slice())?);
        let inputs =
            [&models, &others, &adapters, &baselines].into_iter().flatten().flat_map(|files| &files.paths);
        let report = self
            .report
            .as_ref()
            .map(|path| Output::create_from(path, inputs.chain(&self.text).chain(&self.suite)));
        let report = report.transpose()?;

        let options = LoadOptions { max_concurrent: Some(1), ..self.options.clone() };
        // So that a quantised cache counts as part of the difference.
        let exact = LoadOptions { cache_type: Default::default(), ..options.clone() };
        let baseline = baselines.first().map(|files| Subject { files, adapters: &[], options: exact });
        let mut measure = |files, adapters: &[ModelFiles]| {
            let names = adapters.iter().map(|files| files.name().into()).collect();
            let subject =
                Subject { files, adapters, options: LoadOptions { adapters: names, ..options.clone() } };
            let mut result = self.answers(&subject, suite.as_ref(), progress)?;
            text.iter()
                .try_for_each(|text| self.score(&subject, baseline.as_ref(), text, &mut result, progress))?;
            Ok(result)
        };
        let mut result = measure(&models[0], &adapters)?;
        if !others.is_empty() {
            result["others"] = others.iter().map(|files| measure(files, &[])).collect::<Result<_>>()?;
        }
        if let Some(baseline) = &baseline {
            let mut own = self.answers(baseline, suite.as_ref(), progress)?;
            if text.is_some() {
                (own["perplexity"], own["kld"]) = (result["baselinePerplexity"].clone(), 0.into());
                own["sameTop"] = 1.into();
            }
            result["baseline"] = own;
        }
        result["missed"] = self.thresholds.missed(&result).into();
        if let Some(mut report) = report {
            report.write(page(&result).as_bytes())?;
            report.finish()?;
        }
        Ok(result)
    }

    fn open(&self, subject: &Subject, options: &LoadOptions) -> Result<minnow_runtime::Model> {
        let model = subject.files.open(options, None, subject.adapters)?;
        if self.locks_memory { lock_memory().map(|()| model) } else { Ok(model) }
    }

    /// Its size, its speed if there is to be a report, and how it does on the suite.
    fn answers(&self, subject: &Subject, suite: Option<&Suite>, progress: Progress) -> Result<Value> {
        let files = || [subject.files].into_iter().chain(subject.adapters);
        let name = files().map(ModelFiles::name).collect::<Vec<_>>().join(" + ");
        let mut result = json!({ "model": name, "bytes": files().map(ModelFiles::bytes).sum::<u64>() });
        if suite.is_none() && self.report.is_none() {
            return Ok(result);
        }
        let mut model = self.open(subject, &subject.options)?;
        if self.report.is_some() {
            result["decodeTokensPerSecond"] = decode_speed(&mut model)?.into();
        }
        if let Some(suite) = suite {
            result["suite"] = suite.run(&mut model, progress)?;
        }
        Ok(result)
    }

    fn score(
        &self,
        subject: &Subject,
        baseline: Option<&Subject>,
        text: &str,
        result: &mut Value,
        progress: Progress,
    ) -> Result<()> {
        let open = |subject: &Subject| {
            let context_length = subject.options.context_length.or(Some(USUAL_CHUNK));
            self.open(
                subject,
                &LoadOptions { context_length, outputs: Some(ROWS), ..subject.options.clone() },
            )
        };
        let (mut model, mut baseline) = (open(subject)?, baseline.map(open).transpose()?);
        let baseline = baseline.as_mut().map(|model| &mut model.parts);
        let scores = evaluate(&mut model.parts, baseline, text, self.max_chunks, progress)?;
        result["perplexity"] = scores.perplexity.into();
        (result["chunks"], result["scoredTokens"]) = (scores.chunks.into(), scores.scored_tokens.into());
        if let Some(comparison) = scores.comparison {
            result["baselinePerplexity"] = comparison.baseline_perplexity.into();
            (result["kld"], result["sameTop"]) = (comparison.kld.into(), comparison.same_top.into());
        }
        Ok(())
    }
}
