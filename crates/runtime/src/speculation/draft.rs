//! Guesses from a smaller model, which follows one stream at a time on a scheduler of its own.

use std::{
    mem,
    task::{Poll, Waker, ready},
};

use minnow_engine::{
    Result, Token, ensure,
    generation::Generation,
    scheduler::{MAX_GUESSES, Reuse, Scheduler, Share},
    tokenizer::Tokenizer,
};

use super::{GRADES, Guess, Payoff};
use crate::{Clock, Parts, RequestId, pace::CPU_PROMPT_ROWS};

/// Models of one family pad their vocabularies to different sizes.
const MAX_PADDING: usize = 256;

/// The least probability that the draft gives a guess of each grade but the lowest.
const CONFIDENCES: [f32; GRADES - 1] = [0.2, 0.35, 0.5, 0.65, 0.8, 0.93];

pub struct Draft {
    parts: Parts,
    scheduler: Scheduler,
    /// The tokens that both models have.
    vocabulary: usize,
    /// The stream, and how many of its tokens the scheduler has.
    follows: Option<(RequestId, usize)>,
    /// The batch under way, and the time spent on it.
    flight: Option<(Share, f64)>,
    guesses: Vec<Guess>,
}

impl Draft {
    pub fn new(parts: Parts, target: &Tokenizer) -> Result<Self> {
        let (own, vocabulary) = (&parts.tokenizer, parts.tokenizer.len().min(target.len()));
        ensure!(parts.pooling.is_none(), InvalidArgument, "the draft is an embedding model");
        let agrees = |token| {
            own.piece(token) == target.piece(token)
                || own.piece(token).is_empty()
                || target.piece(token).is_empty()
        };
        ensure!(
            own.len().abs_diff(target.len()) <= MAX_PADDING && (0..vocabulary as Token).all(agrees),
            InvalidArgument,
            "the draft has another vocabulary than the model; use a smaller model of the same family, or \"lookup\""
        );
        let scheduler = Scheduler::new(parts.needs, parts.placement.context_length, 1);
        Ok(Self { parts, scheduler, vocabulary, follows: None, flight: None, guesses: Vec::new() })
    }

    pub fn forget(&mut self, id: RequestId) {
        if self.follows.take_if(|(stream, _)| *stream == id).is_some() {
            self.scheduler.remove(id);
            self.flight = None;
        }
    }

    /// How many of a stream's tokens it has yet to read, at most.
    pub fn unread(&self, id: RequestId, tokens: &[Token]) -> usize {
        tokens.len() - self.follows.filter(|(stream, _)| *stream == id).map_or(0, |(_, known)| known)
    }

    /// Whether it has begun a round for a stream that has not moved on since.
    pub fn is_busy(&self, id: RequestId, tokens: &[Token]) -> bool {
        self.follows == Some((id, tokens.len()))
    }

    /// Tells the scheduler of the tokens that it lacks.
    fn follow(&mut self, id: RequestId, tokens: &[Token]) {
        let known = self.follows.map_or(0, |(_, known)| known);
        let in_range = |&token: &Token| if (token as usize) < self.vocabulary { token } else { 0 };
        let new: Vec<_> = tokens[known..].iter().map(in_range).collect();
        match known {
            0 => self.scheduler.add(id, new, Reuse::with(0)),
            _ => self.scheduler.append(id, &new),
        }
        self.follows = Some((id, tokens.len()));
        self.guesses.clear();
    }

    /// Gives up to `most` guesses. Each call does a short piece of work.
    pub(super) fn poll(
        &mut self,
        (id, tokens): (RequestId, &[Token]),
        generation: &Generation,
        most: usize,
        payoff: &mut Payoff,
        clock: Clock,
        waker: &Waker,
    ) -> Poll<Result<Vec<Guess>>> {
        if let Some((other, _)) = self.follows.filter(|(stream, _)| *stream != id) {
            self.forget(other);
        }
        if tokens.len() + MAX_GUESSES > self.parts.placement.context_length {
            return Poll::Ready(Ok(Vec::new()));
        }
        // While other streams ran beside it, this one may have moved on from a batch that is still under way.
        let began = clock();
        if self.flight.is_none() {
            if !self.is_busy(id, tokens) {
                self.follow(id, tokens);
            }
            let (batch, shares) = self.scheduler.schedule(CPU_PROMPT_ROWS);
            let Some(&share) = shares.first() else { return Poll::Ready(Ok(Vec::new())) };
            self.parts.backend.submit(batch)?;
            self.flight = Some((share, 0.0));
        }
        let outcome = self.parts.backend.poll(waker);
        self.flight.iter_mut().for_each(|(_, ms)| *ms += clock() - began);
        ready!(outcome)?;
        if let Some((share, ms)) = self.flight.take() {
            self.scheduler.complete(share);
            payoff.record_draft(share.rows, ms);
            if share.outputs > 0 && self.is_busy(id, tokens) {
                let logits = &mut self.parts.backend.logits(share.outputs - 1)[..self.vocabulary];
                let Some((token, confidence)) = generation.guess(logits, self.guesses.len()) else {
                    return Poll::Ready(Ok(mem::take(&mut self.guesses)));
                };
                self.guesses
                    .push(Guess { token, grade: CONFIDENCES.partition_point(|&least| least <= confidence) });
                if !(self.guesses.len() < most
                    && payoff.worth_another(&self.guesses)
                    && self.scheduler.guess(id, &[token]))
                {
                    return Poll::Ready(Ok(mem::take(&mut self.guesses)));
                }
            }
        }
        waker.wake_by_ref();
        Poll::Pending
    }
}
