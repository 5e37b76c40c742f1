//! Submits batches to the back end, and samples tokens from their results. With speculative decoding, this is
//! also where draft tokens are verified.

use std::task::{Poll, ready};

use minnow_engine::{
    Result, Token, backend::SamplingSupport, batch::Batch, sampling::SamplingParams,
    scheduler::ScheduledChunk,
};

use super::{Event, Model, RequestId};
use crate::{
    LoadedModel,
    decode::speculative::{DecodingSequence, Drafts},
};

/// A batch that the back end is working on.
pub struct InFlightBatch {
    /// The chunks whose requests are still running, each with the index of its first output if it has any.
    pub chunks: Vec<(ScheduledChunk, Option<usize>)>,
    rows: usize,
    /// Whether the back end samples the tokens itself, so that no logits are read back.
    samples_on_device: bool,
    is_chained: bool,
    drafts: Drafts,
}

impl Model {
    /// Whether the back end can sample the token of a request that comes after those of the batches in flight
    /// and `later` more.
    fn can_sample_on_device(&self, id: RequestId, later: usize) -> bool {
        let request = self.requests.iter().find(|request| request.id == id);
        request.is_some_and(|request| {
            request.generation.can_sample_on_device(&self.loaded.tokenizer, self.in_flight.len() + later)
        })
    }

    /// The parameters for sampling each output of a batch on the back end. If any output needs its logits, there
    /// are none, and the logits of all are read back.
    fn sampling_params(&mut self, chunks: &[ScheduledChunk], drafts: &Drafts) -> Option<Vec<SamplingParams>> {
        let outputs = || chunks.iter().flat_map(|chunk| (0..chunk.outputs).map(|later| (chunk.id, later)));
        if !outputs().all(|(id, later)| self.can_sample_on_device(id, later)) {
            return None;
        }
        let params = |(id, later): (RequestId, usize)| {
            let request = self.requests.iter_mut().find(|request| request.id == id)?;
            request.generation.sampling_params(
                &self.loaded.tokenizer,
                self.in_flight.len(),
                drafts.of(id).get(..later)?,
            )
        };
        outputs().map(params).collect()
    }

    /// Proposes draft tokens and adds them to the scheduler.
    fn propose_drafts(&mut self) -> Poll<Drafts> {
        let Some(speculator) = &mut self.speculator else { return Poll::Ready(Drafts::default()) };
        let decoding = self.scheduler.sequences_to_draft_for();
        let sequences =
            self.requests.iter_mut().filter(|request| request.sampled_tokens > 0).filter_map(|request| {
                let &(id, tokens) = decoding.iter().find(|(id, _)| *id == request.id)?;
                Some(DecodingSequence { id, tokens, generation: &mut request.generation })
            });
        let sequences: Vec<_> = sequences.collect();
        if sequences.len() < decoding.len().max(1) {
            return Poll::Ready(Drafts::default());
        }
        let outcome = ready!(speculator.poll(sequences, &self.loaded.tokenizer, self.clock, &self.waker));
        let mut drafts = outcome.unwrap_or_else(|_| {
            // The draft model has run out of memory or lost its device, and the reply can do without it.
            speculator.draft_model = None;
            Drafts::default()
        });
        drafts.0.retain(|(id, tokens)| !tokens.is_empty() && self.scheduler.add_draft_tokens(*id, tokens));
        Poll::Ready(drafts)
    }

    fn wants_to_draft(&mut self) -> bool {
        let speculator = self.speculator.as_mut();
        speculator
            .is_some_and(|speculator| speculator.wants_to_draft(&self.scheduler.sequences_to_draft_for()))
    }

    /// Submits a batch if none is in flight, and then chains more decode steps to it while the back end can
    /// sample them. It is pending while every sequence waits for an encoder.
    pub(super) fn launch(&mut self) -> Poll<Result<()>> {
        if self.in_flight.is_empty() {
            let drafts = ready!(self.propose_drafts());
            let rows = match self.loaded.pooling {
                Some(_) => self.batch_sizer.pooled_rows(),
                None => self.batch_sizer.prefill_rows(self.scheduler.is_decoding()),
            };
            let (batch, chunks) = self.scheduler.schedule(rows);
            let is_encoding = match (&self.vision, &self.loaded.audio_encoder) {
                (Some(vision), _) => Some(vision.is_encoding()),
                (None, audio) => audio.as_ref().map(|encoder| encoder.is_encoding()),
            };
            if let Some(is_encoding) = is_encoding.filter(|_| chunks.is_empty()) {
                // An encoder at work wakes the caller itself.
                if !is_encoding {
                    self.waker.wake_by_ref();
                }
                return Poll::Pending;
            }
            self.started_at = (self.clock)();
            for request in &mut self.requests {
                if chunks.iter().any(|chunk| chunk.id == request.id) {
                    request.scheduled_at.get_or_insert(self.started_at);
                }
            }
            self.submit(batch, chunks, drafts)?;
        }
        while self.loaded.backend.sampling_support() == SamplingSupport::Chained
            && self.in_flight.len() < self.batch_sizer.chain_length()
            && self.kv_transfers.is_empty()
            && self.in_flight[0].drafts.tokens() == 0
            && !self.wants_to_draft()
            && let Some(last) = self.in_flight.back().filter(|last| last.samples_on_device)
            && last.chunks.iter().all(|(chunk, _)| self.can_sample_on_device(chunk.id, 0))
            && let Some((batch, chunks)) =
                self.scheduler.schedule_chained(|id| last.chunks.iter().find(|(chunk, _)| chunk.id == id)?.1)
        {
            self.submit(batch, chunks, Drafts::default())?;
        }
        Poll::Ready(Ok(()))
    }

    fn submit(&mut self, mut batch: Batch, chunks: Vec<ScheduledChunk>, drafts: Drafts) -> Result<()> {
        if self.loaded.backend.sampling_support() >= SamplingSupport::Tokens {
            batch.sampling_params = self.sampling_params(&chunks, &drafts).unwrap_or_default();
        }
        let mut outputs = 0;
        let numbered = |chunk: ScheduledChunk| {
            outputs += chunk.outputs;
            (chunk, (chunk.outputs > 0).then_some(outputs - chunk.outputs))
        };
        self.in_flight.push_back(InFlightBatch {
            chunks: chunks.into_iter().map(numbered).collect(),
            rows: batch.rows.len(),
            samples_on_device: !batch.sampling_params.is_empty(),
            is_chained: batch.is_chained,
            drafts,
        });
        self.loaded.backend.submit(batch)
    }

    /// Starts to read back the logits of the batch that has just finished, if a constraint voids one of its
    /// samples. Returns whether it did, and the batch is then in flight again.
    pub(super) fn fetch_logits_if_needed(&mut self) -> Result<bool> {
        let Some(finished) = self.in_flight.front_mut().filter(|batch| batch.samples_on_device) else {
            return Ok(false);
        };
        let LoadedModel { backend, tokenizer, .. } = &mut self.loaded;
        let is_needed = finished.chunks.iter().any(|&(chunk, output)| {
            let request = self.requests.iter_mut().find(|request| request.id == chunk.id);
            request.zip(output).is_some_and(|(request, output)| {
                request.generation.needs_logits(&backend.samples()[output], tokenizer)
            })
        });
        if is_needed {
            finished.samples_on_device = false;
            backend.fetch_logits()?;
        }
        Ok(is_needed)
    }

    pub(super) fn complete(&mut self, finished: &InFlightBatch) -> Vec<Event> {
        let now = (self.clock)();
        let ms = now - std::mem::replace(&mut self.started_at, now);
        let verified = finished.drafts.tokens();
        if verified == 0 {
            self.batch_sizer.record(finished.rows, finished.is_chained, ms);
        }
        let only_decodes = finished.rows == finished.chunks.len() + verified;
        if let Some(speculator) = self.speculator.as_mut().filter(|_| only_decodes) {
            speculator.record_step(finished.chunks.len(), verified, ms);
        }
        let mut events = Vec::new();
        for &(chunk, output) in &finished.chunks {
            self.scheduler.complete(chunk);
            let Some(first) = output else { continue };
            if self.loaded.pooling.is_some() {
                events.extend(self.record_pooled(chunk, first));
            } else if let Some(index) = self.scorings.iter().position(|scoring| scoring.id == chunk.id) {
                events.extend(self.record_scores(index, chunk, first));
            } else if let Some(index) = self.windows.iter().position(|window| window.id == chunk.id) {
                events.extend(self.advance_window(index, first));
            } else if let Some(tokens) = self.sample(finished, chunk.id, first, &mut events) {
                self.scheduler.append(chunk.id, &tokens);
                if let Some(speculator) = self.speculator.as_mut().filter(|_| only_decodes) {
                    speculator.record_tokens(chunk.id, &tokens, finished.drafts.of(chunk.id).len());
                }
            }
        }
        events
    }

    /// Samples from a request's outputs in turn, for as long as each token equals the next draft token.
    /// Returns the new tokens, or `None` if the request has finished.
    fn sample(
        &mut self,
        finished: &InFlightBatch,
        id: RequestId,
        first: usize,
        events: &mut Vec<Event>,
    ) -> Option<Vec<Token>> {
        let index = self.requests.iter().position(|request| request.id == id)?;
        let request = &mut self.requests[index];
        let LoadedModel { backend, tokenizer, .. } = &mut self.loaded;
        let before = request.generation.tokens.len();
        let draft_tokens = finished.drafts.of(id);
        request.speculation.iter_mut().for_each(|stats| stats.drafted += draft_tokens.len());
        let mut accepted = 0;
        let finish = loop {
            let finish = match finished.samples_on_device {
                true => request.generation.accept_sample(&backend.samples()[first + accepted], tokenizer),
                false => request.generation.advance(backend.logits(first + accepted), tokenizer),
            };
            if let Ok(finish) = finish {
                let now = (self.clock)();
                self.latencies[request.sampled_tokens.min(1)].record(now - request.last_token_at);
                request.emit_token_events(now, finish.is_some(), events);
            }
            match finish.transpose() {
                Some(finish) => break finish,
                None if draft_tokens.get(accepted) == request.generation.tokens.last() => accepted += 1,
                None => return Some(request.generation.tokens[before..].to_vec()),
            }
            request.speculation.iter_mut().for_each(|stats| stats.accepted += 1);
        };
        let request = self.requests.remove(index);
        let cached_tokens = self.scheduler.cached_tokens(id);
        // Appending lets the prefix cache keep the pages that accepted draft tokens filled.
        self.scheduler.append(id, &request.generation.tokens[before..]);
        self.cancel(id);
        events.push(Event::Done(
            id,
            finish.and_then(|reason| request.into_reply(reason, cached_tokens, (self.clock)())),
        ));
        None
    }
}
