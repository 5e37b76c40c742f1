//! Draft tokens from a smaller model with the same vocabulary. It follows one sequence at a time, with its
//! own scheduler and KV cache.

use std::{
    mem,
    task::{Poll, Waker, ready},
};

use minnow_engine::{
    Result, Token,
    backend::SamplingSupport,
    ensure,
    generation::Generation,
    limits::MAX_DRAFT_TOKENS,
    lora::NO_ADAPTER,
    scheduler::{PrefixCaching, ScheduledChunk, Scheduler},
    tokenizer::Tokenizer,
};

use super::{CONFIDENCE_LEVELS, DraftPolicy, DraftToken};
use crate::{Clock, LoadedModel, RequestId, decode::batch_sizer::CPU_PREFILL_ROWS};

/// Models of one family pad their vocabularies to different sizes.
const MAX_PADDING: usize = 256;

/// The draft model's probability at which each confidence level after the lowest begins.
const CONFIDENCE_THRESHOLDS: [f32; CONFIDENCE_LEVELS - 1] = [0.2, 0.35, 0.5, 0.65, 0.8, 0.93];

struct DraftBatch {
    chunk: ScheduledChunk,
    samples_on_device: bool,
    /// The milliseconds spent on it, up to the clock's reading at `counted_until`.
    ms: f64,
    counted_until: f64,
}

pub struct DraftModel {
    loaded: LoadedModel,
    scheduler: Scheduler,
    /// The number of tokens that both models have.
    vocab_size: usize,
    /// The request that it follows, and how many of that request's tokens its scheduler has.
    following: Option<(RequestId, usize)>,
    in_flight: Option<DraftBatch>,
    draft_tokens: Vec<DraftToken>,
}

impl DraftModel {
    pub fn new(loaded: LoadedModel, target: &Tokenizer) -> Result<Self> {
        let tokenizer = &loaded.tokenizer;
        let vocab_size = loaded.tokenizer.len().min(target.len());
        ensure!(loaded.pooling.is_none(), InvalidArgument, "the draft is an embedding model");
        let agrees = |token| {
            tokenizer.piece(token) == target.piece(token)
                || tokenizer.piece(token).is_empty()
                || target.piece(token).is_empty()
        };
        ensure!(
            tokenizer.len().abs_diff(target.len()) <= MAX_PADDING && (0..vocab_size as Token).all(agrees),
            InvalidArgument,
            "the draft has another vocabulary than the model; use a smaller model of the same family, or \"lookup\""
        );
        let scheduler = Scheduler::new(loaded.cache_needs, loaded.placement.context_length, 1);
        Ok(Self { loaded, scheduler, vocab_size, following: None, in_flight: None, draft_tokens: Vec::new() })
    }

    pub fn forget(&mut self, id: RequestId) {
        if self.following.take_if(|(request, _)| *request == id).is_some() {
            self.scheduler.remove(id);
            self.in_flight = None;
        }
    }

    /// An upper bound on how many of a sequence's tokens it has yet to prefill.
    pub fn unprocessed_tokens(&self, id: RequestId, tokens: &[Token]) -> usize {
        tokens.len() - self.following.filter(|(request, _)| *request == id).map_or(0, |(_, known)| known)
    }

    /// Whether it has begun drafting for this sequence at its current length.
    pub fn is_drafting(&self, id: RequestId, tokens: &[Token]) -> bool {
        self.following == Some((id, tokens.len()))
    }

    /// Gives its scheduler the sequence's new tokens.
    fn follow(&mut self, id: RequestId, tokens: &[Token]) {
        let known = self.following.map_or(0, |(_, known)| known);
        // Padding becomes token 0, and so do the tokens of an image, which a draft model cannot see.
        let in_range = |&token: &Token| if (token as usize) < self.vocab_size { token } else { 0 };
        let new: Vec<_> = tokens[known..].iter().map(in_range).collect();
        match known {
            0 => self.scheduler.add(id, new, PrefixCaching::enabled(NO_ADAPTER)),
            _ => self.scheduler.append(id, &new),
        }
        self.following = Some((id, tokens.len()));
        self.draft_tokens.clear();
    }

    /// Drafts up to `max_tokens` tokens. Each call does a short piece of work.
    pub(super) fn poll(
        &mut self,
        (id, tokens): (RequestId, &[Token]),
        generation: &Generation,
        max_tokens: usize,
        policy: &mut DraftPolicy,
        clock: Clock,
        waker: &Waker,
    ) -> Poll<Result<Vec<DraftToken>>> {
        if let Some((other, _)) = self.following.filter(|(request, _)| *request != id) {
            self.forget(other);
        }
        if tokens.len() + MAX_DRAFT_TOKENS > self.loaded.placement.context_length {
            return Poll::Ready(Ok(Vec::new()));
        }
        // While other sequences were running, this one may have advanced past a batch that is still in
        // flight.
        let began = clock();
        if self.in_flight.is_none() {
            if !self.is_drafting(id, tokens) {
                self.follow(id, tokens);
            }
            let (mut batch, chunks) = self.scheduler.schedule(CPU_PREFILL_ROWS);
            let Some(&chunk) = chunks.first() else { return Poll::Ready(Ok(Vec::new())) };
            if self.loaded.backend.sampling_support() >= SamplingSupport::Tokens {
                let earlier: Vec<_> = self.draft_tokens.iter().map(|draft| draft.token).collect();
                let params = generation.draft_sampling_params(self.vocab_size, &earlier);
                batch.sampling_params = params.map_or(Vec::new(), |params| vec![params; chunk.outputs]);
            }
            let samples_on_device = !batch.sampling_params.is_empty();
            self.loaded.backend.submit(batch)?;
            self.in_flight = Some(DraftBatch { chunk, samples_on_device, ms: 0.0, counted_until: began });
        }
        let outcome = self.loaded.backend.poll(waker);
        if let Some(batch) = &mut self.in_flight {
            // A GPU works between polls too, and a CPU only during them.
            let since = if self.loaded.placement.gpu_layers > 0 { batch.counted_until } else { began };
            batch.counted_until = clock();
            batch.ms += batch.counted_until - since;
        }
        ready!(outcome)?;
        if let Some(DraftBatch { chunk, samples_on_device, ms, .. }) = self.in_flight.take() {
            self.scheduler.complete(chunk);
            policy.record_draft(chunk.rows, ms);
            if chunk.outputs > 0 && self.is_drafting(id, tokens) {
                let backend = &mut self.loaded.backend;
                let sampled = if samples_on_device {
                    backend.samples()[chunk.outputs - 1].as_draft_token()
                } else {
                    let logits = &mut backend.logits(chunk.outputs - 1)[..self.vocab_size];
                    generation.sample_draft_token(logits, self.draft_tokens.len())
                };
                let Some((token, probability)) = sampled else {
                    return Poll::Ready(Ok(mem::take(&mut self.draft_tokens)));
                };
                let level = CONFIDENCE_THRESHOLDS.partition_point(|&threshold| threshold <= probability);
                self.draft_tokens.push(DraftToken { token, level });
                if !(self.draft_tokens.len() < max_tokens
                    && policy.should_draft_more(&self.draft_tokens)
                    && self.scheduler.add_draft_tokens(id, &[token]))
                {
                    return Poll::Ready(Ok(mem::take(&mut self.draft_tokens)));
                }
            }
        }
        waker.wake_by_ref();
        Poll::Pending
    }
}
