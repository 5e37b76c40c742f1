//! Saving and restoring the KV cache: finds the slots of a cached prefix, and reserves slots for a saved one.
//! No batch may be scheduled while their bytes are being copied.

use alloc::{boxed::Box, vec::Vec};

use super::{PrefixCaching, Scheduler, sequence::Sequence};
use crate::{Token, kv_cache::CacheSlot, lora::AdapterId};

/// Slots that are reserved for a saved prefix, until this is passed to [`Scheduler::finish_restore`].
pub struct RestoreReservation(Box<Sequence>);

impl RestoreReservation {
    /// In the order of [`Scheduler::cached_prefix`].
    pub fn slots(&self) -> Vec<CacheSlot> {
        self.0.slots()
    }
}

impl Scheduler {
    /// How many of `tokens` are in the prefix cache, and the slots that hold them: their pages first, then
    /// any sliding window pages and recurrent state.
    pub fn cached_prefix(&mut self, tokens: &[Token], adapter: AdapterId) -> (usize, Vec<CacheSlot>) {
        // A dummy token is appended, since a prompt's last token never comes from the prefix cache.
        let mut sequence = Sequence::new(0, [tokens, &[0]].concat(), PrefixCaching::enabled(adapter));
        sequence.match_prefix(&mut self.pools);
        let found = (sequence.computed, sequence.slots());
        sequence.release(&mut self.pools);
        found
    }

    /// Reserves slots for `tokens`, which must fill whole pages. Returns `None` if running sequences leave no
    /// room.
    pub fn reserve_restore(&mut self, tokens: Vec<Token>, adapter: AdapterId) -> Option<RestoreReservation> {
        let mut sequence = Sequence::new(0, tokens, PrefixCaching::enabled(adapter));
        sequence.reserve_for_restore(&mut self.pools).then(|| RestoreReservation(sequence.into()))
    }

    /// Releases a reservation. If every slot was filled, its pages enter the prefix cache.
    pub fn finish_restore(&mut self, RestoreReservation(mut sequence): RestoreReservation, is_filled: bool) {
        if is_filled {
            sequence.complete(&mut self.pools, sequence.tokens.len());
        }
        sequence.release(&mut self.pools);
    }
}
