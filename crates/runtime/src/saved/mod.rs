//! Copies a prompt's cache to a file and back. The scheduler rests meanwhile, so no page changes hands.

mod file;

use std::task::{Poll, Waker, ready};

use minnow_engine::{
    ErrorCode, Result, Token,
    adapter::AdapterId,
    pages::{PAGE_TOKENS, Slot},
    scheduler::{Landing, Scheduler},
};

use self::file::{CacheFile, hash_words};
pub use self::file::{Storage, is_cache_file};
use crate::{Parts, RequestId};

/// A step copies about this much.
const STEP_BYTES: usize = 8 << 20;

/// Stands for all that the bytes of a cache depend on.
fn identity(parts: &Parts, adapter: AdapterId) -> u64 {
    let (model, adapter) = (parts.fingerprints[0], parts.fingerprints[adapter as usize]);
    hash_words(&[model, adapter, parts.cache_type.bits() as u64, parts.placement.gpu_layers as u64])
}

enum Stage {
    ToSave(Vec<Token>, AdapterId),
    /// The slots that are left, and how many of them the back end is copying.
    Saving(Vec<Slot>, usize),
    ToRestore,
    /// With how many slots are filled.
    Restoring(Landing, usize),
}

pub struct Transfer {
    pub id: RequestId,
    file: CacheFile,
    stage: Stage,
}

impl Transfer {
    pub fn save(id: RequestId, storage: Box<dyn Storage>, tokens: Vec<Token>, adapter: AdapterId) -> Self {
        Self { id, file: CacheFile::open(storage), stage: Stage::ToSave(tokens, adapter) }
    }

    pub fn restore(id: RequestId, storage: Box<dyn Storage>) -> Self {
        Self { id, file: CacheFile::open(storage), stage: Stage::ToRestore }
    }

    /// Gives how many tokens the file holds after a save, or the cache after a restore. Call [`end`](Self::end) next.
    pub fn poll(
        &mut self,
        scheduler: &mut Scheduler,
        parts: &mut Parts,
        waker: &Waker,
    ) -> Poll<Result<usize>> {
        match &mut self.stage {
            Stage::ToSave(tokens, adapter) => {
                let ((count, slots), identity) =
                    (scheduler.cached(tokens, *adapter), identity(parts, *adapter));
                let (saved, is_alike) = (&self.file.tokens, self.file.identity == identity);
                if is_alike && saved.len() >= count && tokens.starts_with(saved) {
                    return Poll::Ready(Ok(saved.len()));
                }
                let common = saved
                    .iter()
                    .zip(&tokens[..count])
                    .take_while(|(saved, token)| is_alike && saved == token);
                let kept = common.count() / PAGE_TOKENS;
                self.file.rewrite(identity, &tokens[..count], kept)?;
                self.stage = Stage::Saving(slots[kept..].to_vec(), 0);
            }
            Stage::Saving(slots, copying) => {
                let mut largest = STEP_BYTES;
                if *copying > 0 {
                    ready!(parts.backend.poll(waker))?;
                    let copies = parts.backend.copies();
                    slots.drain(..*copying);
                    largest = copies.iter().map(Vec::len).fold(1, usize::max);
                    copies.iter().try_for_each(|bytes| self.file.append(bytes))?;
                }
                let Some(first) = slots.first() else {
                    return Poll::Ready(self.file.finish().map(|()| self.file.tokens.len()));
                };
                // Only slots of one kind have one size.
                let alike = slots
                    .iter()
                    .take_while(|slot| std::mem::discriminant(*slot) == std::mem::discriminant(first));
                *copying = alike.count().min(STEP_BYTES / largest).clamp(1, 64);
                parts.backend.copy_out(&slots[..*copying])?;
            }
            Stage::ToRestore => {
                let (tokens, mut adapters) = (&self.file.tokens, 0..parts.fingerprints.len() as AdapterId);
                let adapter = adapters.find(|&adapter| identity(parts, adapter) == self.file.identity);
                let Some(adapter) = adapter.filter(|_| !tokens.is_empty()) else { return Poll::Ready(Ok(0)) };
                let cached = scheduler.cached(tokens, adapter).0;
                let landing = (cached < tokens.len()).then(|| scheduler.make_room(tokens.clone(), adapter));
                let Some(landing) = landing.flatten() else { return Poll::Ready(Ok(cached)) };
                self.stage = Stage::Restoring(landing, 0);
            }
            Stage::Restoring(landing, filled) => {
                ready!(parts.backend.poll(waker))?;
                let (slots, mut bytes, mut copied) = (landing.slots(), Vec::new(), 0);
                if *filled == slots.len() {
                    return Poll::Ready(Ok(self.file.tokens.len()));
                }
                while *filled < slots.len() && copied < STEP_BYTES {
                    self.file.read(*filled, &mut bytes)?;
                    parts.backend.copy_in(slots[*filled], &bytes)?;
                    (*filled, copied) = (*filled + 1, copied + bytes.len());
                }
            }
        }
        waker.wake_by_ref();
        Poll::Pending
    }

    /// A file that proved damaged, or was left half written, is emptied. Failing to restore is then no error: the
    /// prompt is computed again.
    pub fn end(mut self, scheduler: &mut Scheduler, outcome: Result<usize>) -> Result<usize> {
        let code = outcome.as_ref().err().map(|error| error.code);
        if code == Some(ErrorCode::Integrity) || (code.is_some() && matches!(self.stage, Stage::Saving(..))) {
            // If this fails too, the checksums still refuse what is left.
            drop(self.file.rewrite(0, &[], 0));
        }
        match self.stage {
            Stage::Restoring(landing, _) => scheduler.land(landing, outcome.is_ok()),
            Stage::ToRestore => {}
            Stage::ToSave(..) | Stage::Saving(..) => return outcome,
        }
        Ok(outcome.unwrap_or(0))
    }
}
