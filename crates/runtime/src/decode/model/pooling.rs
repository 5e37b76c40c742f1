//! Runs `embed` and `rerank` requests. Each of a request's sequences is a fork, and short ones share batches.

use std::mem;

use minnow_engine::{
    Result,
    limits::MAX_PREFILL_ROWS,
    lora::NO_ADAPTER,
    scheduler::{PrefixCaching, ScheduledChunk, Scheduler},
};

use super::{Event, Model, RequestId, admission::ensure_room};
use crate::{LoadOptions, LoadedModel, PoolingRequest, decode::pooling::pool};

/// The most texts in a batch. Even short ones then fill its rows.
const MAX_TEXTS_IN_BATCH: usize = 64;

pub struct ActivePooling {
    pub id: RequestId,
    request: PoolingRequest,
    results: Vec<Vec<f32>>,
    /// How many sequences have gone to the scheduler.
    started: usize,
    /// The tokens of those that have not finished.
    queued_tokens: usize,
}

impl ActivePooling {
    /// Queues only enough to fill a batch, so that a long list takes turns with other requests.
    fn queue_more(&mut self, scheduler: &mut Scheduler) {
        while self.queued_tokens < MAX_PREFILL_ROWS
            && let Some(tokens) = self.request.sequences.get(self.started)
        {
            scheduler.add_fork((self.id, self.started), tokens.clone(), PrefixCaching::enabled(NO_ADAPTER));
            self.queued_tokens += tokens.len();
            self.started += 1;
        }
    }
}

/// The most sequences in a batch. A search model takes more than it has requests, if the back end has the outputs
/// for them and they need no more recurrent states or sliding window pages.
pub fn max_sequences(loaded: &LoadedModel, options: &LoadOptions) -> usize {
    let needs = loaded.cache_needs;
    let texts = if needs.needs_whole_sequence { MAX_TEXTS_IN_BATCH } else { options.outputs() };
    let has_room = needs.size(loaded.placement.context_length, texts) == loaded.placement.cache;
    loaded.placement.concurrency.max(if loaded.pooling.is_some() && has_room { texts } else { 0 })
}

impl Model {
    /// Queues a request that ends with [`Event::Pooled`].
    pub fn start_pooling(&mut self, id: RequestId, request: PoolingRequest) -> Result<()> {
        ensure_room(self.poolings.len())?;
        let results = vec![Vec::new(); request.sequences.len()];
        let mut pooling = ActivePooling { id, request, results, started: 0, queued_tokens: 0 };
        pooling.queue_more(&mut self.scheduler);
        self.poolings.push(pooling);
        Ok(())
    }

    /// Runs one request to its end, for callers that may block and have no other request.
    pub fn pool(&mut self, id: RequestId, request: PoolingRequest) -> Result<Vec<Vec<f32>>> {
        self.start_pooling(id, request)?;
        self.run_until(id, |event| match event {
            Event::Pooled(_, results) => Ok(Some(results)),
            _ => Ok(None),
        })
    }

    /// Takes the outputs of a sequence's last chunk, of which `first` is the index in the batch. Returns its
    /// request's event, if that has ended.
    pub(super) fn record_pooled(&mut self, chunk: ScheduledChunk, first: usize) -> Option<Event> {
        let pooling = self.poolings.iter_mut().find(|pooling| pooling.id == chunk.id)?;
        self.scheduler.remove_fork((chunk.id, chunk.fork));
        let event = match pool(&mut self.loaded, first..first + chunk.outputs, pooling.request.dimensions) {
            Ok(result) => {
                pooling.results[chunk.fork] = result;
                pooling.queued_tokens -= pooling.request.sequences[chunk.fork].len();
                pooling.queue_more(&mut self.scheduler);
                if pooling.queued_tokens > 0 {
                    return None;
                }
                Event::Pooled(chunk.id, mem::take(&mut pooling.results))
            }
            Err(error) => Event::Done(chunk.id, Err(error)),
        };
        self.cancel(chunk.id);
        Some(event)
    }
}
