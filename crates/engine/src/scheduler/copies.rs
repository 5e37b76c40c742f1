//! Finds the slots of a cached prefix to save, and room for one that was saved. No batch may be scheduled while
//! their bytes are being copied.

use alloc::vec::Vec;

use super::{Reuse, Scheduler, sequence::Sequence};
use crate::{Token, adapter::AdapterId, pages::Slot};

/// Slots that are held for a saved prefix, until they are given to [`Scheduler::land`].
pub struct Landing(Sequence);

impl Landing {
    /// In the order of [`Scheduler::cached`].
    pub fn slots(&self) -> Vec<Slot> {
        self.0.slots()
    }
}

impl Scheduler {
    /// How many of `tokens` a prompt could start from, and what holds them: first a slot for each page.
    pub fn cached(&mut self, tokens: &[Token], adapter: AdapterId) -> (usize, Vec<Slot>) {
        // As a prompt that goes on, since a prompt's last token never comes from the cache.
        let mut sequence = Sequence::new(0, [tokens, &[0]].concat(), Reuse::with(adapter));
        sequence.reuse_prefix(&mut self.pools);
        let found = (sequence.computed, sequence.slots());
        sequence.release(&mut self.pools);
        found
    }

    /// `tokens` fill whole pages. There is none if running sequences leave no room.
    pub fn make_room(&mut self, tokens: Vec<Token>, adapter: AdapterId) -> Option<Landing> {
        let mut sequence = Sequence::new(0, tokens, Reuse::with(adapter));
        sequence.reserve_for_copies(&mut self.pools).then_some(Landing(sequence))
    }

    /// Prompts can then start from the prefix, if every slot was filled.
    pub fn land(&mut self, Landing(mut sequence): Landing, is_filled: bool) {
        if is_filled {
            sequence.complete(&mut self.pools, sequence.tokens.len());
        }
        sequence.release(&mut self.pools);
    }
}
