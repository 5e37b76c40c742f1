//! Drives requests through the scheduler and a back end, a short step at a time.

use std::{
    collections::VecDeque,
    task::{Poll, Waker},
};

use minnow_engine::{
    Error, ErrorCode, Result, Token,
    backend::{Batch, Selection},
    ensure, error,
    generation::{Choice, Generation},
    scheduler::{Scheduler, SequenceId, Share},
};

use crate::{
    EmbedOptions, Input, LoadOptions, Parts, Reply, Request, TokenizeOptions, active::Active,
    embedding::pool, loader::Vacant, pace::Pace,
};

pub type RequestId = SequenceId;

/// Milliseconds since 1970, never going back.
pub type Clock = fn() -> f64;

const MAX_WAITING: usize = 1024;

#[derive(Debug)]
pub enum Event {
    /// A token was chosen. Its text is empty while a character or a possible stop string is unfinished.
    Token(RequestId, String),
    Done(RequestId, Result<Reply>),
    /// An embedding that fails ends with [`Event::Done`].
    Embedded(RequestId, Vec<f32>),
    /// The GPU is gone. Requests wait until the host calls [`Model::resume`] or [`Model::abandon`].
    DeviceLost(Error),
}

/// A batch that the back end is working on.
struct Flight {
    /// Those whose requests still run, each with the number of its first output if it has any.
    shares: Vec<(Share, Option<usize>)>,
    rows: usize,
    has_choices: bool,
    is_chained: bool,
}

pub struct Model {
    pub parts: Parts,
    /// Woken when another [`step`](Self::step) is worthwhile. Only a browser's GPU makes a caller wait for it.
    pub waker: Waker,
    clock: Clock,
    scheduler: Scheduler,
    requests: Vec<Active>,
    embeddings: Vec<RequestId>,
    /// Oldest first. All but the first are chained.
    flights: VecDeque<Flight>,
    /// When the back end could start on the first of them.
    started_at: f64,
    pace: Pace,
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
            is_lost: false,
            parts,
        }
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

    /// The tokens that the model would be given for `input`.
    pub fn prompt(&mut self, input: &Input, thinking: Option<bool>) -> Result<Vec<Token>> {
        let Parts { tokenizer, template, .. } = &mut self.parts;
        let mut tokens = match input {
            Input::Tokens(tokens) => return tokenizer.check(tokens.iter().copied()).map(|()| tokens.clone()),
            Input::Prompt(text) => tokenizer.encode(text, true),
            Input::Messages(messages) => {
                let template = template.as_mut().map_err(|error| error.clone())?;
                template.encode(tokenizer, messages, thinking, (self.clock)())?
            }
        };
        if let Some(bos) = tokenizer.bos.filter(|bos| tokenizer.adds_bos && tokens.first() != Some(bos)) {
            tokens.insert(0, bos);
        }
        Ok(tokens)
    }

    fn ensure_room(&self) -> Result<()> {
        ensure!(
            self.scheduler.waiting() < MAX_WAITING,
            Busy,
            "{MAX_WAITING} requests are already waiting; let some finish first"
        );
        Ok(())
    }

    /// Queues a request. Its `id` must not be that of one that is running.
    pub fn start(&mut self, id: RequestId, request: Request) -> Result<()> {
        let requested_at = (self.clock)();
        ensure!(
            self.parts.pooling.is_none(),
            UnsupportedModel,
            "this model makes embeddings, and cannot generate text; use embed"
        );
        self.ensure_room()?;
        let prompt = self.prompt(&request.input, request.thinking)?;
        let (tokenizer, context_length) = (&self.parts.tokenizer, self.parts.placement.context_length);
        ensure!(!prompt.is_empty(), InvalidArgument, "the prompt is empty");
        ensure!(
            prompt.len() < context_length,
            ContextOverflow,
            "the prompt has {} tokens, which leaves no room in a context of {context_length}; shorten it, or load \
             the model with a larger contextLength",
            prompt.len()
        );
        let biased = request.settings.sampling.logit_bias.iter().map(|&(token, _)| token);
        tokenizer.check(biased).map_err(|error| error.within("logitBias"))?;
        let continues = !matches!(request.input, Input::Messages(_));
        let generation =
            Generation::new(request.settings, tokenizer, &prompt, context_length - prompt.len(), continues);
        self.requests.push(Active::new(id, generation, prompt.len(), requested_at));
        self.scheduler.add(id, prompt, request.cache_prompt);
        Ok(())
    }

    /// Queues a text to embed, as a request.
    pub fn start_embedding(&mut self, id: RequestId, text: &str, options: EmbedOptions) -> Result<()> {
        ensure!(
            self.parts.pooling.is_some(),
            UnsupportedModel,
            "this model generates text; embed needs an embedding model, such as all-MiniLM-L6-v2"
        );
        self.ensure_room()?;
        let (tokenizer, limit) = (&self.parts.tokenizer, self.parts.placement.context_length);
        let mut tokens = tokenizer.encode_document(text);
        ensure!(!tokens.is_empty(), InvalidArgument, "the text is empty");
        if let (true, Some(&last)) = (tokens.len() > limit, tokens.last()) {
            ensure!(
                options.truncate,
                ContextOverflow,
                "the text has {} tokens, and the context only {limit}; shorten it, or pass truncate: true",
                tokens.len()
            );
            tokens.truncate(limit);
            // The text's own are never control tokens, so this one closes it.
            if tokenizer.is_control(last) {
                tokens[limit - 1] = last;
            }
        }
        self.embeddings.push(id);
        self.scheduler.add(id, tokens, true);
        Ok(())
    }

    /// Drops a request. It gets no more events.
    pub fn cancel(&mut self, id: RequestId) {
        self.scheduler.remove(id);
        self.requests.retain(|request| request.id != id);
        self.embeddings.retain(|&other| other != id);
        self.flights.iter_mut().for_each(|flight| flight.shares.retain(|(share, _)| share.id != id));
        if self.flights.iter().all(|flight| flight.shares.is_empty()) {
            self.flights.clear();
        }
    }

    pub fn is_idle(&self) -> bool {
        self.requests.is_empty() && self.embeddings.is_empty()
    }

    /// Does a short piece of work. Call it until the model is idle.
    pub fn step(&mut self) -> Vec<Event> {
        if self.is_idle() || self.is_lost {
            return Vec::new();
        }
        let outcome = match self.launch() {
            Ok(()) => self.parts.backend.poll(&self.waker),
            Err(error) => Poll::Ready(Err(error)),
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
        let identity = |parts: &Parts| {
            (parts.parameters, parts.weight_bytes, parts.tokenizer.len(), parts.placement.context_length)
        };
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
        self.start(id, request)?;
        while !self.is_idle() {
            for event in self.step() {
                match event {
                    Event::Token(_, text) => on_token(&text).inspect_err(|_| self.cancel(id))?,
                    Event::Done(_, result) => return result,
                    Event::Embedded(..) => {}
                    Event::DeviceLost(error) => {
                        self.abandon(&error);
                        return Err(error);
                    }
                }
            }
        }
        Err(error!(Internal, "the request was lost"))
    }

    /// How the back end is to choose a request's token, after those of the batches under way.
    fn choice(&self, id: RequestId) -> Option<Choice> {
        let request = self.requests.iter().find(|request| request.id == id)?;
        request.generation.choice(&self.parts.tokenizer, self.flights.len())
    }

    /// Gives the back end a batch if it has none, and then chains more to it while sampling allows.
    fn launch(&mut self) -> Result<()> {
        if self.flights.is_empty() {
            let (batch, shares) =
                self.scheduler.schedule(self.pace.prompt_rows(self.scheduler.is_decoding()));
            self.started_at = (self.clock)();
            for request in &mut self.requests {
                if shares.iter().any(|share| share.id == request.id) {
                    request.scheduled_at.get_or_insert(self.started_at);
                }
            }
            self.submit(batch, shares)?;
        }
        while self.parts.backend.selection() == Selection::Chains
            && self.flights.len() < self.pace.chain_length()
            && let Some(last) = self.flights.back().filter(|last| last.has_choices)
            && last.shares.iter().all(|(share, _)| self.choice(share.id).is_some())
            && let Some((batch, shares)) =
                self.scheduler.schedule_ahead(|id| last.shares.iter().find(|(share, _)| share.id == id)?.1)
        {
            self.submit(batch, shares)?;
        }
        Ok(())
    }

    fn submit(&mut self, mut batch: Batch, shares: Vec<Share>) -> Result<()> {
        if self.parts.backend.selection() >= Selection::Tokens {
            // If one output needs its logits, all of them come back.
            let choices = shares.iter().filter(|share| share.outputs > 0).map(|share| self.choice(share.id));
            batch.choices = choices.collect::<Option<_>>().unwrap_or_default();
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
        });
        self.parts.backend.submit(batch)
    }

    fn fail(&mut self, ids: Vec<RequestId>, error: &Error) -> Vec<Event> {
        ids.iter().for_each(|&id| self.cancel(id));
        self.flights.clear();
        ids.into_iter().map(|id| Event::Done(id, Err(error.clone()))).collect()
    }

    fn complete(&mut self, flight: &Flight) -> Vec<Event> {
        let now = (self.clock)();
        self.pace.record(flight.rows, flight.is_chained, now - self.started_at);
        self.started_at = now;
        let mut events = Vec::new();
        for &(share, output) in &flight.shares {
            self.scheduler.complete(share);
            if let (Some(pooling), Some(first)) = (self.parts.pooling, output) {
                self.cancel(share.id);
                events.push(match pool(&mut *self.parts.backend, pooling, first..first + share.outputs) {
                    Ok(vector) => Event::Embedded(share.id, vector),
                    Err(error) => Event::Done(share.id, Err(error)),
                });
            }
            let index = self.requests.iter().position(|request| request.id == share.id);
            let (Some(output), Some(index)) = (output, index) else { continue };
            let (request, Parts { backend, tokenizer, .. }) = (&mut self.requests[index], &mut self.parts);
            let finish = match flight.has_choices {
                true => request.generation.accept(backend.chosen()[output], tokenizer),
                false => request.generation.advance(backend.logits(output), tokenizer),
            };
            let now = (self.clock)();
            if finish.is_ok() {
                events.push(Event::Token(share.id, request.take_text(now)));
            }
            match (finish.transpose(), request.generation.tokens.last()) {
                (None, Some(&token)) => self.scheduler.append(share.id, token),
                (None, None) => unreachable!("a reply that goes on has a token"),
                (Some(finish), _) => {
                    let (request, cached_tokens) =
                        (self.requests.remove(index), self.scheduler.reused_tokens(share.id));
                    self.cancel(share.id);
                    events.push(Event::Done(
                        share.id,
                        finish.map(|reason| request.into_reply(reason, cached_tokens, now)),
                    ));
                }
            }
        }
        events
    }
}
