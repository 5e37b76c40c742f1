//! Scoring: sequences whose tokens are all known, and that need logits at each position of a continuation.
//!
//! One request may have several at once, its forks. They share a prompt through the prefix cache, and their
//! continuations stay out of it.

use alloc::vec::Vec;

use super::{PrefixCaching, Scheduler, SequenceId, sequence::Sequence};
use crate::Token;

#[derive(Clone, Copy, Debug)]
pub struct ScoredPositions {
    /// How many tokens every sequence of the request starts with.
    pub shared: usize,
    /// The first position whose logits are wanted, as are those of all later ones. It is at least `shared`.
    pub first_output: usize,
}

impl Scheduler {
    /// Gives a fork its next sequence. If it can, the fork keeps its place in the batch, and the KV cache
    /// entries of the tokens that its last sequence also began with. It gives way to other requests that are
    /// waiting, though, since there may be thousands of continuations.
    ///
    /// Once a fork has given its last output, call this or [`remove_fork`](Self::remove_fork) before
    /// scheduling again.
    pub fn score(
        &mut self,
        (id, fork): (SequenceId, usize),
        tokens: Vec<Token>,
        positions: ScoredPositions,
        prefix_caching: PrefixCaching,
    ) {
        if self.waiting.iter().all(|sequence| sequence.id == id)
            && let Some(sequence) = self.running.iter_mut().find(|sequence| sequence.is(id, fork))
        {
            let common = sequence.tokens.iter().zip(&tokens).take_while(|(old, new)| old == new).count();
            if sequence.rewind(&mut self.pools, common.min(positions.first_output)) {
                sequence.tokens = tokens;
                sequence.scored = Some(positions);
                return;
            }
        }
        self.remove_fork((id, fork));
        let mut sequence = Sequence::new(id, tokens, prefix_caching);
        (sequence.fork, sequence.scored) = (fork, Some(positions));
        self.waiting.push_back(sequence);
    }

    /// Like [`add`](Self::add), for one of a request's several sequences, such as its texts to embed.
    pub fn add_fork(&mut self, (id, fork): (SequenceId, usize), tokens: Vec<Token>, caching: PrefixCaching) {
        self.add(id, tokens, caching);
        if let Some(sequence) = self.waiting.back_mut() {
            sequence.fork = fork;
        }
    }

    /// Removes a fork that has finished.
    pub fn remove_fork(&mut self, (id, fork): (SequenceId, usize)) {
        if let Some(index) = self.running.iter().position(|sequence| sequence.is(id, fork)) {
            self.running.remove(index).release(&mut self.pools);
        }
    }

    /// The most sequences in a batch.
    pub fn max_running(&self) -> usize {
        self.max_running
    }
}
