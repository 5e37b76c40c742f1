//! Perplexity and KL divergence, by the method of `llama-perplexity`: the text is cut into chunks that
//! share no context, and the second half of each is scored.

use minnow_engine::{
    Result, Token,
    batch::Batch,
    ensure,
    generation::{log_sum_exp, top_k_logits},
    tokenizer::Tokenizer,
};
use minnow_native::Progress;
use minnow_runtime::LoadedModel;

/// Rows in a batch, which bounds the memory that logits take. Load the models with this as `outputs`.
pub const LOGIT_ROWS: usize = 64;

/// Tokens with a lower log-probability under the baseline are left out of the KL divergence, as llama.cpp does.
const MIN_LOGPROB: f32 = -16.0;

#[derive(Clone, Copy, Debug)]
pub struct Scores {
    pub perplexity: f64,
    pub chunks: usize,
    pub scored_tokens: usize,
    pub comparison: Option<Comparison>,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Comparison {
    pub baseline_perplexity: f64,
    /// The mean KL divergence from the baseline, in nats.
    pub kld: f64,
    /// Top-1 agreement: the fraction of positions where both models rank the same token first.
    pub same_top: f64,
}

/// A chunk is as long as the model's context. `max_chunks` limits how many are taken from the start.
/// A model that has an adapter uses it.
pub fn evaluate(
    model: &mut LoadedModel,
    mut baseline: Option<&mut LoadedModel>,
    text: &str,
    max_chunks: usize,
    progress: Progress,
) -> Result<Scores> {
    let context = model.placement.context_length;
    let tokenizer = &model.tokenizer;
    let embeds = model.pooling.or(baseline.as_ref().and_then(|parts| parts.pooling));
    ensure!(
        embeds.is_none(),
        UnsupportedModel,
        "an embedding model predicts no tokens, so it has no perplexity"
    );
    let bos = tokenizer.bos.filter(|_| tokenizer.adds_bos);
    let vocabulary = tokenizer.len();
    ensure!(context >= 4, InvalidArgument, "a context of {context} leaves nothing to score; use 4 or more");
    if let Some(baseline) = baseline.as_deref() {
        ensure_same_vocabulary(tokenizer, &baseline.tokenizer, "baseline")?;
    }
    let tokens: Vec<Token> = bos.into_iter().chain(tokenizer.encode(text, false)).collect();
    let chunks = (tokens.len() / context).min(max_chunks);
    ensure!(
        chunks > 0,
        InvalidArgument,
        "the text has {} tokens, fewer than one chunk of {context}; use more text or a smaller context",
        tokens.len()
    );

    let mut cross_entropy = 0.0;
    let mut sums = Comparison::default();
    let mut scored_tokens = 0;
    for (index, chunk) in tokens.chunks_exact(context).take(chunks).enumerate() {
        let mut inputs = chunk[..context - 1].to_vec();
        inputs[0] = bos.unwrap_or(inputs[0]);
        for (first, rows) in (0..).step_by(LOGIT_ROWS).zip(inputs.chunks(LOGIT_ROWS)) {
            progress("Scoring", (index * context + first) as u64, (chunks * context) as u64);
            let scored = first.max(context / 2)..first + rows.len();
            for parts in baseline.as_deref_mut().into_iter().chain([&mut *model]) {
                let mut batch = Batch::single_sequence(rows, first, scored.len(), parts.placement.cache);
                batch.sequences[0].adapter = (!parts.adapters.is_empty()).into();
                parts.backend.run(batch)?;
            }
            for (output, position) in scored.enumerate() {
                let next = chunk[position + 1] as usize;
                let logprobs = to_logprobs(&mut model.backend.logits(output)[..vocabulary]);
                cross_entropy -= f64::from(logprobs[next]);
                scored_tokens += 1;
                if let Some(baseline) = &mut baseline {
                    sums.add(to_logprobs(&mut baseline.backend.logits(output)[..vocabulary]), logprobs, next);
                }
            }
        }
    }
    let mean = |sum: f64| sum / scored_tokens as f64;
    ensure!(
        (cross_entropy + sums.kld).is_finite(),
        CorruptModel,
        "the model's output is not finite, so its weights are damaged"
    );
    let comparison = baseline.map(|_| Comparison {
        baseline_perplexity: mean(sums.baseline_perplexity).exp(),
        kld: mean(sums.kld),
        same_top: mean(sums.same_top),
    });
    Ok(Scores { perplexity: mean(cross_entropy).exp(), chunks, scored_tokens, comparison })
}

/// `role` is what the user calls the other model.
pub fn ensure_same_vocabulary(own: &Tokenizer, other: &Tokenizer, role: &str) -> Result<()> {
    ensure!(
        other.len() == own.len()
            && (0..own.len() as Token).all(|token| other.piece(token) == own.piece(token)),
        InvalidArgument,
        "the {role} has a different vocabulary, so the two cannot be compared"
    );
    Ok(())
}

fn to_logprobs(logits: &mut [f32]) -> &[f32] {
    let normaliser = log_sum_exp(logits);
    logits.iter_mut().for_each(|logit| *logit -= normaliser);
    logits
}

impl Comparison {
    /// Adds one position to fields that hold sums.
    fn add(&mut self, baseline: &[f32], model: &[f32], next: usize) {
        let top = |logprobs| top_k_logits(logprobs, 1).first().map(|&(token, _)| token);
        let likely = baseline.iter().zip(model).filter(|&(&base, _)| base > MIN_LOGPROB);
        self.kld += likely.map(|(base, other)| f64::from(base.exp() * (base - other))).sum::<f64>();
        self.same_top += f64::from(top(baseline) == top(model));
        self.baseline_perplexity -= f64::from(baseline[next]);
    }
}
