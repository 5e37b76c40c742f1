//! Gives the back end batches, and turns their results into tokens.

use std::task::{Poll, ready};

use minnow_engine::{
    Result, Token,
    backend::{Batch, Selection},
    generation::Choice,
    scheduler::Share,
};

use super::{Event, Model, RequestId};
use crate::{Parts, embedding::pool};

/// A batch that the back end is working on.
pub struct Flight {
    /// Those whose requests still run, each with the number of its first output if it has any.
    pub shares: Vec<(Share, Option<usize>)>,
    rows: usize,
    has_choices: bool,
    is_chained: bool,
    /// What its one stream's later rows stand for.
    guesses: Vec<Token>,
}

impl Model {
    /// How the back end is to choose a request's token, after those of the batches under way and `later` more.
    fn choice(&self, id: RequestId, later: usize) -> Option<Choice> {
        let request = self.requests.iter().find(|request| request.id == id)?;
        request.generation.choice(&self.parts.tokenizer, self.flights.len() + later)
    }

    /// Has the scheduler add guesses to a lone stream, if they are worth it. Streams together already share the weights.
    fn guess(&mut self) -> Poll<Vec<Token>> {
        let stream = self.scheduler.lone_stream();
        let request = self
            .requests
            .iter()
            .find(|request| stream.is_some_and(|(id, _)| id == request.id) && request.samples > 0);
        let (Some(speculator), Some(stream @ (id, _)), Some(request)) =
            (&mut self.speculator, stream, request)
        else {
            return Poll::Ready(Vec::new());
        };
        let guesses = ready!(speculator.poll(stream, &request.generation, self.clock, &self.waker))
            .unwrap_or_else(|_| {
                // The draft has run out of memory, and the reply does not need it.
                speculator.draft = None;
                Vec::new()
            });
        Poll::Ready(if !guesses.is_empty() && self.scheduler.guess(id, &guesses) {
            guesses
        } else {
            Vec::new()
        })
    }

    fn wants_to_guess(&mut self) -> bool {
        let both = self.speculator.as_mut().zip(self.scheduler.lone_stream());
        both.is_some_and(|(speculator, (id, tokens))| speculator.is_keen(id, tokens))
    }

    /// Gives the back end a batch if it has none, and then chains more to it while sampling allows.
    pub(super) fn launch(&mut self) -> Poll<Result<()>> {
        if self.flights.is_empty() {
            let guesses = ready!(self.guess());
            let (batch, shares) =
                self.scheduler.schedule(self.pace.prompt_rows(self.scheduler.is_decoding()));
            self.started_at = (self.clock)();
            for request in &mut self.requests {
                if shares.iter().any(|share| share.id == request.id) {
                    request.scheduled_at.get_or_insert(self.started_at);
                }
            }
            self.submit(batch, shares, guesses)?;
        }
        while self.parts.backend.selection() == Selection::Chains
            && self.flights.len() < self.pace.chain_length()
            && self.transfers.is_empty()
            && self.flights[0].guesses.is_empty()
            && !self.wants_to_guess()
            && let Some(last) = self.flights.back().filter(|last| last.has_choices)
            && last.shares.iter().all(|(share, _)| self.choice(share.id, 0).is_some())
            && let Some((batch, shares)) =
                self.scheduler.schedule_ahead(|id| last.shares.iter().find(|(share, _)| share.id == id)?.1)
        {
            self.submit(batch, shares, Vec::new())?;
        }
        Poll::Ready(Ok(()))
    }

    fn submit(&mut self, mut batch: Batch, shares: Vec<Share>, guesses: Vec<Token>) -> Result<()> {
        if self.parts.backend.selection() >= Selection::Tokens {
            // If one output needs its logits, all of them come back.
            let outputs = shares.iter().flat_map(|share| (0..share.outputs).map(|later| (share.id, later)));
            batch.choices =
                outputs.map(|(id, later)| self.choice(id, later)).collect::<Option<_>>().unwrap_or_default();
        }
        let mut outputs = 0;
        let numbered = |share: Share| {
            outputs += share.outputs;
            (share, (share.outputs > 0).then_some(outputs - share.outputs))
        };
        self.flights.push_back(Flight {
            shares: shares.into_iter().map(numbered).collect(),
            rows: batch.rows.len(),
            has_choices: !batch.choices.is_empty(),
            is_chained: batch.is_chained,
            guesses,
        });
        self.parts.backend.submit(batch)
    }

    pub(super) fn complete(&mut self, flight: &Flight) -> Vec<Event> {
        let now = (self.clock)();
        let ms = now - std::mem::replace(&mut self.started_at, now);
        if flight.guesses.is_empty() {
            self.pace.record(flight.rows, flight.is_chained, ms);
        }
        let mut events = Vec::new();
        for &(share, output) in &flight.shares {
            self.scheduler.complete(share);
            let Some(first) = output else { continue };
            if let Some(pooling) = self.parts.pooling {
                self.cancel(share.id);
                events.push(match pool(&mut *self.parts.backend, pooling, first..first + share.outputs) {
                    Ok(vector) => Event::Embedded(share.id, vector),
                    Err(error) => Event::Done(share.id, Err(error)),
                });
            } else if let Some(tokens) = self.sample(flight, share.id, first, &mut events) {
                self.scheduler.append(share.id, &tokens);
                if let Some(speculator) = self.speculator.as_mut().filter(|_| flight.rows == share.outputs) {
                    speculator.learn(share.id, &tokens, flight.guesses.len(), ms);
                }
            }
        }
        events
    }

    /// Samples from a request's outputs, for as long as they bear out the guesses. Gives the tokens if it goes on.
    fn sample(
        &mut self,
        flight: &Flight,
        id: RequestId,
        first: usize,
        events: &mut Vec<Event>,
    ) -> Option<Vec<Token>> {
        let index = self.requests.iter().position(|request| request.id == id)?;
        let (request, Parts { backend, tokenizer, .. }) = (&mut self.requests[index], &mut self.parts);
        let before = request.generation.tokens.len();
        request.guesses.iter_mut().for_each(|guesses| guesses.checked += flight.guesses.len());
        let mut taken = 0;
        let finish = loop {
            let finish = match flight.has_choices {
                true => request.generation.accept(backend.chosen()[first + taken], tokenizer),
                false => request.generation.advance(backend.logits(first + taken), tokenizer),
            };
            if let Ok(finish) = finish {
                let now = (self.clock)();
                self.latencies[request.samples.min(1)].record(now - request.heard_at);
                request.report(now, finish.is_some(), events);
            }
            match finish.transpose() {
                Some(finish) => break finish,
                None if flight.guesses.get(taken) == request.generation.tokens.last() => taken += 1,
                None => return Some(request.generation.tokens[before..].to_vec()),
            }
            request.guesses.iter_mut().for_each(|guesses| guesses.right += 1);
        };
        let (request, cached_tokens) = (self.requests.remove(index), self.scheduler.reused_tokens(id));
        // So that the pages that the right guesses filled are kept for the next turn.
        self.scheduler.append(id, &request.generation.tokens[before..]);
        self.cancel(id);
        events.push(Event::Done(
            id,
            finish.and_then(|reason| request.into_reply(reason, cached_tokens, (self.clock)())),
        ));
        None
    }
}
