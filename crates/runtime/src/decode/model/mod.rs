//! The continuous batching loop. It drives requests through the scheduler and a back end in short steps, so
//! that the host can cancel a request or add another between any two.

mod admission;
mod batches;
mod pooling;
mod replay;
mod scoring;
mod speech;

use std::{
    collections::VecDeque,
    task::{Poll, Waker},
};

use minnow_engine::{
    Error, ErrorCode, Result, Token,
    backend::NO_MEMORY_TO_GROW,
    ensure, error,
    scheduler::{Scheduler, SequenceId},
    vision::Encoder,
};
use serde_json::{Value, json};

pub use self::admission::Admitted;
use self::{batches::InFlightBatch, pooling::ActivePooling, scoring::ActiveScoring, speech::ActiveWindow};
use super::{
    active_request::ActiveRequest,
    batch_sizer::{BatchSizer, CPU_PREFILL_ROWS},
    latency::Latencies,
    speculative::{DraftModel, Speculator},
    vision::Vision,
};
use crate::{
    DraftSource, GrammarCompiler, LoadOptions, LoadedModel, Reply, Request, TokenizeOptions,
    kv_store::KvTransfer, load::loaded_model::NullBackend, speech::WindowResult,
};

pub type RequestId = SequenceId;

/// Milliseconds since 1970, never going back.
pub type Clock = fn() -> f64;

#[derive(Debug)]
pub enum Event {
    /// A token was sampled, and added this text to the answer. The text is empty while a character or a tag
    /// is incomplete.
    Token(RequestId, String),
    Reasoning(RequestId, String),
    /// A tool call has begun, or more of its arguments' JSON has arrived.
    ToolCall {
        id: RequestId,
        index: usize,
        call_id: String,
        name: String,
        arguments: String,
    },
    /// A KV cache of this many tokens was saved or restored.
    KvTransferDone(RequestId, Result<usize>),
    Done(RequestId, Result<Reply>),
    /// The result for each text of a [`PoolingRequest`](crate::PoolingRequest). A failure ends with [`Event::Done`].
    Pooled(RequestId, Vec<Vec<f32>>),
    /// The result of `score` or `classify`, as the npm package gives it. A failure ends with [`Event::Done`].
    Scored(RequestId, Value),
    /// The result of [`Model::start_window`]. A failure ends with [`Event::Done`].
    Transcribed(RequestId, Box<WindowResult>),
    /// The GPU is gone. Requests wait until the host calls [`Model::resume`] or [`Model::abandon`].
    DeviceLost(Error),
}

impl Event {
    pub fn request(&self) -> Option<RequestId> {
        match self {
            Self::Token(id, _)
            | Self::Reasoning(id, _)
            | Self::ToolCall { id, .. }
            | Self::KvTransferDone(id, _)
            | Self::Done(id, _)
            | Self::Pooled(id, _)
            | Self::Scored(id, _)
            | Self::Transcribed(id, _) => Some(*id),
            Self::DeviceLost(_) => None,
        }
    }
}

pub struct Model {
    pub loaded: LoadedModel,
    /// Woken when another [`step`](Self::step) is worthwhile. Only a browser's GPU makes a caller wait for it.
    pub waker: Waker,
    /// Requests with a schema, regex, grammar or tools need this.
    pub compiler: Option<Box<dyn GrammarCompiler>>,
    /// Requests with images need this.
    vision: Option<Vision>,
    clock: Clock,
    scheduler: Scheduler,
    requests: Vec<ActiveRequest>,
    poolings: Vec<ActivePooling>,
    scorings: Vec<ActiveScoring>,
    windows: Vec<ActiveWindow>,
    /// The batches that the back end is running, oldest first. All but the first are chained: their input
    /// tokens are the previous batch's samples, which stay on the GPU.
    in_flight: VecDeque<InFlightBatch>,
    /// When the back end could start on the oldest batch in flight.
    started_at: f64,
    batch_sizer: BatchSizer,
    speculator: Option<Speculator>,
    /// Saves and restores of the KV cache, which take priority over batches.
    kv_transfers: VecDeque<KvTransfer>,
    /// The times to first token, and the inter-token latencies.
    latencies: [Latencies; 2],
    is_device_lost: bool,
    /// The layers that were on the GPU when it last had no memory for the KV cache to grow.
    too_many_gpu_layers: Option<usize>,
}

impl Model {
    pub fn new(loaded: LoadedModel, options: &LoadOptions, clock: Clock) -> Self {
        let max_sequences = pooling::max_sequences(&loaded, options);
        let mut scheduler =
            Scheduler::new(loaded.cache_needs, loaded.placement.context_length, max_sequences);
        scheduler.max_outputs = options.outputs();
        let is_exact_and_cheap = loaded.placement.gpu_layers == 0 && !loaded.cache_needs.has_state;
        Self {
            waker: Waker::noop().clone(),
            clock,
            scheduler,
            requests: Vec::new(),
            poolings: Vec::new(),
            scorings: Vec::new(),
            windows: Vec::new(),
            in_flight: VecDeque::new(),
            started_at: 0.0,
            batch_sizer: BatchSizer::new(
                loaded.placement.gpu_layers > 0,
                options.cpu_prefill_rows.unwrap_or(CPU_PREFILL_ROWS),
            ),
            compiler: None,
            vision: None,
            speculator: options
                .draft
                .filter(|&draft| draft != DraftSource::Auto || is_exact_and_cheap)
                .map(|_| Speculator::default()),
            kv_transfers: VecDeque::new(),
            latencies: Default::default(),
            is_device_lost: false,
            too_many_gpu_layers: None,
            loaded,
        }
    }

    /// Takes what a [`ProjectorLoader`](crate::ProjectorLoader) has loaded, in place of any earlier encoder.
    /// `fingerprint` is a hash of its weights.
    pub(crate) fn use_encoder(&mut self, encoder: Encoder, fingerprint: u64, is_on_gpu: bool) {
        self.vision = Some(Vision::new(encoder, fingerprint, is_on_gpu));
    }

    /// How many tiles the encoder has computed. Those that a cache covered do not count.
    pub fn encoded_tiles(&self) -> usize {
        self.vision.as_ref().map_or(0, |vision| vision.encoded_tiles)
    }

    /// Takes a model that was loaded with [`LoadOptions::for_draft`].
    pub fn use_draft(&mut self, draft: LoadedModel) -> Result<()> {
        let speculator =
            self.speculator.as_mut().ok_or_else(|| error!(Internal, "the options named no draft"))?;
        speculator.draft_model = Some(DraftModel::new(draft, &self.loaded.tokenizer)?);
        Ok(())
    }

    /// The `Stats` of the npm package, but for the host's memory.
    pub fn stats(&self) -> Value {
        let used = self.scheduler.in_use();
        let size = self.loaded.placement.cache;
        json!({
            "cacheBytes": self.loaded.backend.cache_bytes(),
            "cachePages": { "used": used.pages, "total": size.pages },
            "evictedPages": self.scheduler.evicted_pages(),
            "running": self.scheduler.running(),
            "waiting": self.scheduler.waiting(),
            "firstTokenMs": self.latencies[0].to_json(),
            "betweenTokensMs": self.latencies[1].to_json(),
        })
    }

    pub fn tokenize(&self, text: &str, options: TokenizeOptions) -> Vec<Token> {
        let tokenizer = &self.loaded.tokenizer;
        tokenizer
            .bos
            .filter(|_| options.bos)
            .into_iter()
            .chain(tokenizer.encode(text, options.special))
            .collect()
    }

    /// Drops a request. It gets no more events.
    pub fn cancel(&mut self, id: RequestId) {
        self.scheduler.remove(id);
        self.speculator.iter_mut().for_each(|speculator| speculator.forget(id));
        self.vision.iter_mut().for_each(|vision| vision.forget(id));
        self.requests.retain(|request| request.id != id);
        self.poolings.retain(|pooling| pooling.id != id);
        self.scorings.retain(|scoring| scoring.id != id);
        self.windows.retain(|window| window.id != id);
        self.in_flight.iter_mut().for_each(|batch| batch.chunks.retain(|(chunk, _)| chunk.id != id));
        if self.in_flight.iter().all(|batch| batch.chunks.is_empty()) {
            self.in_flight.clear();
        }
    }

    /// The requests of every kind that have not ended.
    fn request_ids(&self) -> impl Iterator<Item = RequestId> {
        let generating = self.requests.iter().map(|request| request.id);
        generating
            .chain(self.poolings.iter().map(|pooling| pooling.id))
            .chain(self.scorings.iter().map(|scoring| scoring.id))
            .chain(self.windows.iter().map(|window| window.id))
    }

    pub fn is_idle(&self) -> bool {
        self.request_ids().next().is_none() && self.kv_transfers.is_empty()
    }

    /// Does a short piece of work. Call it until the model is idle.
    pub fn step(&mut self) -> Vec<Event> {
        if self.is_idle() || self.is_device_lost {
            return Vec::new();
        }
        if self.in_flight.is_empty()
            && let Some(mut transfer) = self.kv_transfers.pop_front()
        {
            let Poll::Ready(outcome) = transfer.poll(&mut self.scheduler, &mut self.loaded, &self.waker)
            else {
                self.kv_transfers.push_front(transfer);
                return Vec::new();
            };
            // If the device was lost meanwhile, the next batch detects it.
            self.waker.wake_by_ref();
            return vec![Event::KvTransferDone(transfer.id, transfer.end(&mut self.scheduler, outcome))];
        }
        // The encoder gets a slice between any two batches, so that other streams keep flowing.
        if self.in_flight.is_empty()
            && let Some(vision) = &mut self.vision
            && let Err((id, error)) = vision.step(&mut self.scheduler, &self.requests, &self.waker)
        {
            return self.fail_encoding(id, error);
        }
        if !self.windows.is_empty()
            && let Some(events) = self.step_windows()
        {
            return events;
        }
        let outcome = match self.launch() {
            Poll::Ready(Ok(())) => self.loaded.backend.poll(&self.waker),
            other => other,
        };
        let Poll::Ready(result) = outcome else { return Vec::new() };
        self.waker.wake_by_ref();
        match result.and_then(|()| self.fetch_logits_if_needed()) {
            Ok(true) => Vec::new(),
            Ok(false) => self.in_flight.pop_front().map_or(Vec::new(), |batch| self.complete(&batch)),
            Err(error) if error.code == ErrorCode::DeviceLost => self.lose_device(error),
            Err(error) => {
                let chunks = self.in_flight.front().map_or(&[][..], |batch| &batch.chunks);
                let in_batch =
                    self.request_ids().filter(|&id| chunks.iter().any(|(chunk, _)| chunk.id == id));
                self.fail(in_batch.collect(), &error)
            }
        }
    }

    fn fail_encoding(&mut self, id: RequestId, error: Error) -> Vec<Event> {
        self.waker.wake_by_ref();
        match error.code {
            ErrorCode::DeviceLost => self.lose_device(error),
            _ => self.fail(vec![id], &error),
        }
    }

    fn lose_device(&mut self, error: Error) -> Vec<Event> {
        self.in_flight.clear();
        self.scheduler.reset_cache();
        // Frees the old back end's memory for its replacement.
        self.loaded.backend = Box::new(NullBackend);
        self.loaded.audio_encoder = None;
        self.is_device_lost = true;
        if error.message == NO_MEMORY_TO_GROW {
            self.too_many_gpu_layers = Some(self.loaded.placement.gpu_layers);
        }
        vec![Event::DeviceLost(error)]
    }

    /// Changes the options that it was loaded with into those for loading it again, after a lost device.
    pub fn prepare_reload(&self, options: &mut LoadOptions) {
        options.context_length = Some(self.loaded.placement.context_length);
        options.too_many_gpu_layers = self.too_many_gpu_layers;
    }

    /// Carries on after a lost device, with the same model [loaded again](Self::prepare_reload).
    pub fn resume(&mut self, loaded: LoadedModel) -> Result<()> {
        let identity = |loaded: &LoadedModel| (loaded.fingerprints.clone(), loaded.placement.context_length);
        ensure!(identity(&loaded) == identity(&self.loaded), DeviceLost, "the model's file has changed");
        self.batch_sizer.reset(loaded.placement.gpu_layers > 0);
        self.loaded = loaded;
        self.is_device_lost = false;
        Ok(())
    }

    /// Fails every request. After a lost device, the next one gives [`Event::DeviceLost`] again.
    pub fn abandon(&mut self, error: &Error) -> Vec<Event> {
        self.is_device_lost = false;
        self.fail(self.request_ids().collect(), error)
    }

    /// Runs one request to its end, for callers that may block and have no other request.
    pub fn generate(
        &mut self,
        id: RequestId,
        request: Request,
        mut on_token: impl FnMut(&str) -> Result<()>,
    ) -> Result<Reply> {
        self.generate_with(id, request, |event| {
            if let Event::Token(_, text) = event { on_token(text) } else { Ok(()) }
        })
    }

    /// Like [`generate`](Self::generate), but reports reasoning and tool calls too.
    pub fn generate_with(
        &mut self,
        id: RequestId,
        request: Request,
        mut on_event: impl FnMut(&Event) -> Result<()>,
    ) -> Result<Reply> {
        self.start(id, request)?;
        self.run_until(id, |event| match event {
            Event::Done(_, reply) => reply.map(Some),
            other => on_event(&other).map(|()| None),
        })
    }

    /// Steps until `on_event` returns the result of the only request, or until that fails.
    fn run_until<T>(
        &mut self,
        id: RequestId,
        mut on_event: impl FnMut(Event) -> Result<Option<T>>,
    ) -> Result<T> {
        while !self.is_idle() {
            for event in self.step() {
                let outcome = match event {
                    Event::Done(_, Err(error)) => Err(error),
                    Event::DeviceLost(error) => {
                        self.abandon(&error);
                        Err(error)
                    }
                    other => on_event(other).inspect_err(|_| self.cancel(id)),
                };
                if let Some(result) = outcome? {
                    return Ok(result);
                }
            }
        }
        Err(error!(Internal, "the request was lost"))
    }

    fn fail(&mut self, ids: Vec<RequestId>, error: &Error) -> Vec<Event> {
        ids.iter().for_each(|&id| self.cancel(id));
        self.in_flight.clear();
        ids.into_iter().map(|id| Event::Done(id, Err(error.clone()))).collect()
    }
}
