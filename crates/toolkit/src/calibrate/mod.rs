//! Calibration: runs sample text through a model, and gathers statistics of each linear layer's inputs for
//! quantizing and pruning. Their mean squares make an importance matrix (`imatrix`), and their full second
//! moments make the Hessian that GPTQ and Optimal Brain Surgeon use (`calibrator`).

pub(crate) mod calibrator;
pub(crate) mod imatrix;
pub(crate) mod linear_groups;
pub(crate) mod random_tokens;

use std::path::PathBuf;

use minnow_engine::{Result, Token, ensure, gguf::Metadata};

use crate::common::corpus::{Corpus, CorpusFormat, digest};

/// Fewer tokens than this give no usable statistics.
pub const MIN_CALIBRATION_TOKENS: usize = 512;
/// The most tokens in one calibration sequence.
const CALIBRATION_CONTEXT: usize = 512;

/// The calibration data that the user gave.
#[derive(Clone, Debug)]
pub struct Calibration {
    pub path: PathBuf,
    /// None goes by the file's extension.
    pub format: Option<CorpusFormat>,
    /// The most tokens to use.
    pub tokens: usize,
}

impl Calibration {
    /// Takes evenly spaced sequences from the whole file, and records their digest in the model's `metadata`, under
    /// `minnow.TOOL`.
    pub fn sample(
        &self,
        tool: &str,
        metadata: &mut Metadata,
        notes: &mut Vec<String>,
    ) -> Result<Vec<Vec<Token>>> {
        let context_key =
            format!("{}.context_length", metadata.string("general.architecture")?.unwrap_or_default());
        let context = metadata.int(&context_key)?.unwrap_or(usize::MAX).min(CALIBRATION_CONTEXT);
        let corpus = Corpus::read(&self.path, self.format, metadata, context)?;
        let chunks: Vec<_> =
            corpus.examples.iter().flat_map(|example| example.tokens.chunks(context)).collect();
        let total: usize = chunks.iter().map(|chunk| chunk.len()).sum();
        ensure!(
            total >= MIN_CALIBRATION_TOKENS,
            InvalidArgument,
            "{} has {total} tokens, and calibration needs at least {MIN_CALIBRATION_TOKENS}; 16,000 are better",
            self.path.display()
        );
        let count = (self.tokens.min(total) as u64 * chunks.len() as u64 / total as u64).max(1) as usize;
        let sample: Vec<_> = (0..count).map(|index| chunks[index * chunks.len() / count].to_vec()).collect();
        if total < self.tokens / 4 {
            notes.push(format!(
                "The calibration text has only {total} tokens. More would give a better model."
            ));
        }
        metadata.set(&format!("minnow.{tool}.calibration_sha256"), &digest(&sample)[..]);
        Ok(sample)
    }
}
