//! Drives requests through the scheduler and a back end, a short step at a time.

mod batches;
mod starting;

use std::{
    collections::VecDeque,
    task::{Poll, Waker},
};

use minnow_engine::{
    Error, ErrorCode, Result, Token, ensure, error,
    scheduler::{Scheduler, SequenceId},
};
use serde_json::{Value, json};

use self::batches::Flight;
pub use self::starting::Admitted;
use crate::{
    Compiler, LoadOptions, Parts, Reply, Request, TokenizeOptions,
    active::Active,
    latency::Latencies,
    loader::Vacant,
    pace::Pace,
    saved::Transfer,
    speculation::{Draft, Speculator},
};

pub type RequestId = SequenceId;

/// Milliseconds since 1970, never going back.
pub type Clock = fn() -> f64;

#[derive(Debug)]
pub enum Event {
    /// A token was chosen, and added this to the answer. That is nothing while a character or markup is unfinished.
    Token(RequestId, String),
    Reasoning(RequestId, String),
    /// A call has begun, or its arguments have this much more JSON.
    ToolCall {
        id: RequestId,
        index: usize,
        call_id: String,
        name: String,
        arguments: String,
    },
    /// A cache was saved or restored, for this many tokens.
    Copied(RequestId, Result<usize>),
    Done(RequestId, Result<Reply>),
    /// An embedding that fails ends with [`Event::Done`].
    Embedded(RequestId, Vec<f32>),
    /// The GPU is gone. Requests wait until the host calls [`Model::resume`] or [`Model::abandon`].
    DeviceLost(Error),
}

impl Event {
    pub fn request(&self) -> Option<RequestId> {
        match self {
            Self::Token(id, _)
            | Self::Reasoning(id, _)
            | Self::ToolCall { id, .. }
            | Self::Copied(id, _)
            | Self::Done(id, _)
            | Self::Embedded(id, _) => Some(*id),
            Self::DeviceLost(_) => None,
        }
    }
}

pub struct Model {
    pub parts: Parts,
    /// Woken when another [`step`](Self::step) is worthwhile. Only a browser's GPU makes a caller wait for it.
    pub waker: Waker,
    /// Requests with a schema, regex, grammar or tools need this.
    pub compiler: Option<Box<dyn Compiler>>,
    clock: Clock,
    scheduler: Scheduler,
    requests: Vec<Active>,
    embeddings: Vec<RequestId>,
    /// Oldest first. All but the first are chained.
    flights: VecDeque<Flight>,
    /// When the back end could start on the first of them.
    started_at: f64,
    pace: Pace,
    speculator: Option<Speculator>,
    /// These go before any batch.
    transfers: VecDeque<Transfer>,
    /// Before a reply's first token, and between later ones.
    latencies: [Latencies; 2],
    is_lost: bool,
}

impl Model {
    pub fn new(parts: Parts, options: &LoadOptions, clock: Clock) -> Self {
        Self {
            waker: Waker::noop().clone(),
            clock,
            scheduler: Scheduler::new(parts.needs, parts.placement.context_length, options.concurrency()),
            requests: Vec::new(),
            embeddings: Vec::new(),
            flights: VecDeque::new(),
            started_at: 0.0,
            pace: Pace::new(parts.placement.gpu_layers > 0),
            compiler: None,
            speculator: options.draft.map(|_| Speculator::default()),
            transfers: VecDeque::new(),
            latencies: Default::default(),
            is_lost: false,
            parts,
        }
    }

    /// Takes a model that was loaded with [`LoadOptions::for_draft`].
    pub fn use_draft(&mut self, draft: Parts) -> Result<()> {
        let speculator =
            self.speculator.as_mut().ok_or_else(|| error!(Internal, "the options named no draft"))?;
        speculator.draft = Some(Draft::new(draft, &self.parts.tokenizer)?);
        Ok(())
    }

    /// The `Stats` of the npm package, but for the host's memory.
    pub fn stats(&self) -> Value {
        let (held, size) = (self.scheduler.held(), self.parts.placement.cache);
        json!({
            "cacheBytes": self.parts.backend.cache_bytes(),
            "cachePages": { "used": held.pages, "total": size.pages },
            "evictedPages": self.scheduler.evicted_pages(),
            "running": self.scheduler.running(),
            "waiting": self.scheduler.waiting(),
            "firstTokenMs": self.latencies[0].to_json(),
            "betweenTokensMs": self.latencies[1].to_json(),
        })
    }

    pub fn tokenize(&self, text: &str, options: TokenizeOptions) -> Vec<Token> {
        let tokenizer = &self.parts.tokenizer;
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
        self.requests.retain(|request| request.id != id);
        self.embeddings.retain(|&other| other != id);
        self.flights.iter_mut().for_each(|flight| flight.shares.retain(|(share, _)| share.id != id));
        if self.flights.iter().all(|flight| flight.shares.is_empty()) {
            self.flights.clear();
        }
    }

    pub fn is_idle(&self) -> bool {
        self.requests.is_empty() && self.embeddings.is_empty() && self.transfers.is_empty()
    }

    /// Does a short piece of work. Call it until the model is idle.
    pub fn step(&mut self) -> Vec<Event> {
        if self.is_idle() || self.is_lost {
            return Vec::new();
        }
        if self.flights.is_empty()
            && let Some(mut transfer) = self.transfers.pop_front()
        {
            let Poll::Ready(outcome) = transfer.poll(&mut self.scheduler, &mut self.parts, &self.waker)
            else {
                self.transfers.push_front(transfer);
                return Vec::new();
            };
            // If the device is lost, the next batch finds that out.
            self.waker.wake_by_ref();
            return vec![Event::Copied(transfer.id, transfer.end(&mut self.scheduler, outcome))];
        }
        let outcome = match self.launch() {
            Poll::Ready(Ok(())) => self.parts.backend.poll(&self.waker),
            other => other,
        };
        let Poll::Ready(result) = outcome else { return Vec::new() };
        self.waker.wake_by_ref();
        match result {
            Ok(()) => self.flights.pop_front().map_or(Vec::new(), |flight| self.complete(&flight)),
            Err(error) if error.code == ErrorCode::DeviceLost => {
                self.flights.clear();
                self.scheduler.forget_cache();
                // Its memory is needed for the next one.
                self.parts.backend = Box::new(Vacant);
                self.is_lost = true;
                vec![Event::DeviceLost(error)]
            }
            Err(error) => {
                let first = self.flights.front().into_iter().flat_map(|flight| &flight.shares);
                self.fail(first.map(|(share, _)| share.id).collect(), &error)
            }
        }
    }

    /// Carries on after a lost device, with the same model loaded again at the same context length.
    pub fn resume(&mut self, parts: Parts) -> Result<()> {
        let identity = |parts: &Parts| (parts.fingerprints.clone(), parts.placement.context_length);
        ensure!(identity(&parts) == identity(&self.parts), DeviceLost, "the model's file has changed");
        self.pace = Pace::new(parts.placement.gpu_layers > 0);
        (self.parts, self.is_lost) = (parts, false);
        Ok(())
    }

    /// Fails every request. After a lost device, the next one gives [`Event::DeviceLost`] again.
    pub fn abandon(&mut self, error: &Error) -> Vec<Event> {
        self.is_lost = false;
        let ids = self.requests.iter().map(|request| request.id).chain(self.embeddings.iter().copied());
        self.fail(ids.collect(), error)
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

    /// The same, for callers that want to hear of reasoning and calls too.
    pub fn generate_with(
        &mut self,
        id: RequestId,
        request: Request,
        mut on_event: impl FnMut(&Event) -> Result<()>,
    ) -> Result<Reply> {
        self.start(id, request)?;
        while !self.is_idle() {
            for event in self.step() {
                match event {
                    Event::Done(_, result) => return result,
                    Event::DeviceLost(error) => {
                        self.abandon(&error);
                        return Err(error);
                    }
                    other => on_event(&other).inspect_err(|_| self.cancel(id))?,
                }
            }
        }
        Err(error!(Internal, "the request was lost"))
    }

    fn fail(&mut self, ids: Vec<RequestId>, error: &Error) -> Vec<Event> {
        ids.iter().for_each(|&id| self.cancel(id));
        self.flights.clear();
        ids.into_iter().map(|id| Event::Done(id, Err(error.clone()))).collect()
    }
}
