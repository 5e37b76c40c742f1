//! Saves a prompt's KV cache to a file and restores it, so that a conversation can resume without prefill.
//!
//! No batch is scheduled during a transfer, so no page is evicted or reassigned while it is being copied.

mod file;

use std::task::{Poll, Waker, ready};

use minnow_engine::{
    ErrorCode, Result, Token,
    kv_cache::{CacheSlot, PAGE_TOKENS},
    lora::AdapterId,
    scheduler::{RestoreReservation, Scheduler},
};

use self::file::{CacheFile, hash_words};
pub use self::file::{Storage, is_cache_file};
use crate::{LoadedModel, RequestId};

/// A step copies about this much.
const STEP_BYTES: usize = 8 << 20;

/// A hash of everything that the bytes of a KV cache depend on. A file is restored only if its hash matches.
fn fingerprint(loaded: &LoadedModel, adapter: AdapterId) -> u64 {
    let model = loaded.fingerprints[0];
    let adapter = loaded.fingerprints[adapter as usize];
    hash_words(&[model, adapter, loaded.cache_type.bits() as u64, loaded.placement.gpu_layers as u64])
}

enum Stage {
    SaveQueued(Vec<Token>, AdapterId),
    /// The slots still to save, and how many of them the back end is copying now.
    Saving(Vec<CacheSlot>, usize),
    RestoreQueued,
    /// The reserved slots, and how many of them are filled.
    Restoring(RestoreReservation, usize),
}

/// A save or a restore, which advances a step at a time.
pub struct KvTransfer {
    pub id: RequestId,
    file: CacheFile,
    stage: Stage,
}

impl KvTransfer {
    pub fn save(id: RequestId, storage: Box<dyn Storage>, tokens: Vec<Token>, adapter: AdapterId) -> Self {
        Self { id, file: CacheFile::open(storage), stage: Stage::SaveQueued(tokens, adapter) }
    }

    pub fn restore(id: RequestId, storage: Box<dyn Storage>) -> Self {
        Self { id, file: CacheFile::open(storage), stage: Stage::RestoreQueued }
    }

    /// Returns how many tokens the file holds after a save, or the KV cache after a restore. Call
    /// [`end`](Self::end) next.
    pub fn poll(
        &mut self,
        scheduler: &mut Scheduler,
        loaded: &mut LoadedModel,
        waker: &Waker,
    ) -> Poll<Result<usize>> {
        match &mut self.stage {
            Stage::SaveQueued(tokens, adapter) => {
                let (count, slots) = scheduler.cached_prefix(tokens, *adapter);
                let fingerprint = fingerprint(loaded, *adapter);
                let saved = &self.file.tokens;
                let is_same_model = self.file.fingerprint == fingerprint;
                if is_same_model && saved.len() >= count && tokens.starts_with(saved) {
                    return Poll::Ready(Ok(saved.len()));
                }
                let common = saved
                    .iter()
                    .zip(&tokens[..count])
                    .take_while(|(saved, token)| is_same_model && saved == token);
                let kept = common.count() / PAGE_TOKENS;
                self.file.rewrite(fingerprint, &tokens[..count], kept)?;
                self.stage = Stage::Saving(slots[kept..].to_vec(), 0);
            }
            Stage::Saving(slots, copying) => {
                let mut largest = STEP_BYTES;
                if *copying > 0 {
                    ready!(loaded.backend.poll(waker))?;
                    let copies = loaded.backend.copies();
                    slots.drain(..*copying);
                    largest = copies.iter().map(Vec::len).fold(1, usize::max);
                    copies.iter().try_for_each(|bytes| self.file.append(bytes))?;
                }
                let Some(first) = slots.first() else {
                    return Poll::Ready(self.file.finish().map(|()| self.file.tokens.len()));
                };
                // Slots of different kinds differ in size, so a step copies only one kind.
                let same_kind = slots
                    .iter()
                    .take_while(|slot| std::mem::discriminant(*slot) == std::mem::discriminant(first));
                *copying = same_kind.count().min(STEP_BYTES / largest).clamp(1, 64);
                loaded.backend.copy_out(&slots[..*copying])?;
            }
            Stage::RestoreQueued => {
                let tokens = &self.file.tokens;
                let mut adapters = 0..loaded.fingerprints.len() as AdapterId;
                let adapter = adapters.find(|&adapter| fingerprint(loaded, adapter) == self.file.fingerprint);
                let Some(adapter) = adapter.filter(|_| !tokens.is_empty()) else { return Poll::Ready(Ok(0)) };
                let cached = scheduler.cached_prefix(tokens, adapter).0;
                let reservation =
                    (cached < tokens.len()).then(|| scheduler.reserve_restore(tokens.clone(), adapter));
                let Some(reservation) = reservation.flatten() else { return Poll::Ready(Ok(cached)) };
                self.stage = Stage::Restoring(reservation, 0);
            }
            Stage::Restoring(reservation, filled) => {
                ready!(loaded.backend.poll(waker))?;
                let slots = reservation.slots();
                let mut bytes = Vec::new();
                let mut copied = 0;
                if *filled == slots.len() {
                    return Poll::Ready(Ok(self.file.tokens.len()));
                }
                while *filled < slots.len() && copied < STEP_BYTES {
                    self.file.read(*filled, &mut bytes)?;
                    loaded.backend.copy_in(slots[*filled], &bytes)?;
                    *filled += 1;
                    copied += bytes.len();
                }
            }
        }
        waker.wake_by_ref();
        Poll::Pending
    }

    /// Releases the transfer's reservation, and empties a file that is damaged or half written. A failed
    /// restore is not an error, since the prompt can be computed again.
    pub fn end(mut self, scheduler: &mut Scheduler, outcome: Result<usize>) -> Result<usize> {
        let code = outcome.as_ref().err().map(|error| error.code);
        if code == Some(ErrorCode::Integrity) || (code.is_some() && matches!(self.stage, Stage::Saving(..))) {
            // If this fails too, the checksums still refuse what is left.
            drop(self.file.rewrite(0, &[], 0));
        }
        match self.stage {
            Stage::Restoring(reservation, _) => scheduler.finish_restore(reservation, outcome.is_ok()),
            Stage::RestoreQueued => {}
            Stage::SaveQueued(..) | Stage::Saving(..) => return outcome,
        }
        Ok(outcome.unwrap_or(0))
    }
}
