//! Drives requests through the scheduler and a back end, a short step at a time.

use std::task::Poll;

use minnow_engine::{
    Error, Result, Token,
    backend::Batch,
    ensure, error,
    generation::{FinishReason, Generation},
    pages::PAGE_TOKENS,
    scheduler::{Scheduler, SequenceId, Share},
};

use crate::{Input, LoadOptions, Parts, Reply, Request, TokenizeOptions};

pub type RequestId = SequenceId;

/// Milliseconds since 1970, never going back.
pub type Clock = fn() -> f64;

const DEFAULT_CONCURRENT: usize = 4;
const MAX_WAITING: usize = 1024;

/// Prompt rows in a step. More would share each unpacking further, but no longer fit the second cache.
const PROMPT_ROWS: usize = 128;
/// While a stream is running, prompts get about this long of each step, and at least this many rows.
const SHARED_STEP_MS: f64 = 100.0;
const MIN_PROMPT_ROWS: usize = 8;

/// The warm-up decodes a token this many pages deep, to reach the kernels that merge spans of the cache.
const WARM_UP_PAGES: usize = 32;

#[derive(Debug)]
pub enum Event {
    /// A token was chosen. Its text is empty while a character or a possible stop string is unfinished.
    Token(RequestId, String),
    Done(RequestId, Result<Reply>),
}

struct Active {
    id: RequestId,
    generation: Generation,
    prompt_tokens: usize,
    /// How much of the text has gone out in events.
    sent_bytes: usize,
    samples: usize,
    requested_at: f64,
    scheduled_at: Option<f64>,
    first_token_at: f64,
}

pub struct Model {
    pub parts: Parts,
    clock: Clock,
    scheduler: Scheduler,
    requests: Vec<Active>,
    /// The shares of the batch that the back end is working on, and when it started.
    in_flight: Option<(Vec<Share>, f64)>,
    ms_per_prompt_row: f64,
}

impl Model {
    /// Runs a short prompt and a token, so that a browser has optimised the kernels before the first request.
    pub fn new(mut parts: Parts, options: &LoadOptions, clock: Clock) -> Result<Self> {
        let tokens: Vec<_> = (0..PAGE_TOKENS).map(|index| (index % parts.tokenizer.len()) as Token).collect();
        for (tokens, position) in [(&tokens[..], 0), (&tokens[..1], WARM_UP_PAGES * PAGE_TOKENS - 1)] {
            let mut batch = Batch::default();
            // Every page is the same one, so the depth takes no memory.
            batch.push(tokens, position, &[0; WARM_UP_PAGES], 1);
            parts.backend.run(batch)?;
        }
        let scheduler =
            Scheduler::new(parts.context_length, options.max_concurrent.unwrap_or(DEFAULT_CONCURRENT));
        Ok(Self {
            parts,
            clock,
            scheduler,
            requests: Vec::new(),
            in_flight: None,
            ms_per_prompt_row: SHARED_STEP_MS,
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

    /// Queues a request. Its `id` must not be that of one that is running, or was cancelled in this step.
    pub fn start(&mut self, id: RequestId, request: Request) -> Result<()> {
        let requested_at = (self.clock)();
        ensure!(
            self.scheduler.waiting() < MAX_WAITING,
            Busy,
            "{MAX_WAITING} requests are already waiting; let some finish first"
        );
        let prompt = self.prompt(&request.input, request.thinking)?;
        let Parts { tokenizer, context_length, .. } = &self.parts;
        ensure!(!prompt.is_empty(), InvalidArgument, "the prompt is empty");
        ensure!(
            prompt.len() < *context_length,
            ContextOverflow,
            "the prompt has {} tokens, which leaves no room in a context of {context_length}; shorten it, or load \
             the model with a larger contextLength",
            prompt.len()
        );
        let biased = request.settings.sampling.logit_bias.iter().map(|&(token, _)| token);
        tokenizer.check(biased).map_err(|error| error.within("logitBias"))?;
        let continues = !matches!(request.input, Input::Messages(_));
        self.requests.push(Active {
            id,
            generation: Generation::new(
                request.settings,
                tokenizer,
                &prompt,
                context_length - prompt.len(),
                continues,
            ),
            prompt_tokens: prompt.len(),
            sent_bytes: 0,
            samples: 0,
            requested_at,
            scheduled_at: None,
            first_token_at: requested_at,
        });
        self.scheduler.add(id, prompt, request.cache_prompt);
        Ok(())
    }

    /// Drops a request. It gets no more events.
    pub fn cancel(&mut self, id: RequestId) {
        self.scheduler.remove(id);
        self.requests.retain(|request| request.id != id);
        let is_wanted = |share: &Share| self.requests.iter().any(|request| request.id == share.id);
        self.in_flight.take_if(|(shares, _)| !shares.iter().any(is_wanted));
    }

    pub fn is_idle(&self) -> bool {
        self.requests.is_empty()
    }

    /// Does a short piece of work. Call it until the model is idle.
    pub fn step(&mut self) -> Vec<Event> {
        let (shares, started_at) = match self.in_flight.take() {
            Some(in_flight) => in_flight,
            None if self.is_idle() => return Vec::new(),
            None => {
                let (batch, shares) = self.scheduler.schedule(self.prompt_rows());
                let now = (self.clock)();
                for request in self
                    .requests
                    .iter_mut()
                    .filter(|request| shares.iter().any(|share| share.id == request.id))
                {
                    request.scheduled_at.get_or_insert(now);
                }
                if let Err(error) = self.parts.backend.submit(batch) {
                    return self.fail(&shares, &error);
                }
                (shares, now)
            }
        };
        match self.parts.backend.poll() {
            Poll::Pending => {
                self.in_flight = Some((shares, started_at));
                Vec::new()
            }
            Poll::Ready(Err(error)) => self.fail(&shares, &error),
            Poll::Ready(Ok(())) => self.complete(&shares, started_at),
        }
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
                }
            }
        }
        Err(error!(Internal, "the request was lost"))
    }

    fn prompt_rows(&self) -> usize {
        if self.scheduler.is_decoding() {
            ((SHARED_STEP_MS / self.ms_per_prompt_row) as usize).clamp(MIN_PROMPT_ROWS, PROMPT_ROWS)
        } else {
            PROMPT_ROWS
        }
    }

    fn fail(&mut self, shares: &[Share], error: &Error) -> Vec<Event> {
        let mut events = Vec::new();
        for share in shares {
            if self.requests.iter().any(|request| request.id == share.id) {
                self.cancel(share.id);
                events.push(Event::Done(share.id, Err(error.clone())));
            }
        }
        events
    }

    fn complete(&mut self, shares: &[Share], started_at: f64) -> Vec<Event> {
        let rows: usize = shares.iter().map(|share| share.rows).sum();
        if rows >= MIN_PROMPT_ROWS {
            self.ms_per_prompt_row = ((self.clock)() - started_at) / rows as f64;
        }
        shares.iter().for_each(|&share| self.scheduler.complete(share));
        let mut events = Vec::new();
        for (output, share) in shares.iter().filter(|share| share.gives_logits).enumerate() {
            let Some(index) = self.requests.iter().position(|request| request.id == share.id) else {
                continue;
            };
            let request = &mut self.requests[index];
            let finish = request.generation.advance(self.parts.backend.logits(output), &self.parts.tokenizer);
            let now = (self.clock)();
            if request.samples == 0 {
                request.first_token_at = now;
            }
            request.samples += 1;
            if finish.is_ok() {
                events.push(Event::Token(share.id, request.generation.text[request.sent_bytes..].to_owned()));
                request.sent_bytes = request.generation.text.len();
            }
            match (finish.transpose(), request.generation.tokens.last()) {
                (None, Some(&token)) => self.scheduler.append(share.id, token),
                (None, None) => unreachable!("a reply that goes on has a token"),
                (Some(finish), _) => {
                    let (request, cached_tokens) =
                        (self.requests.remove(index), self.scheduler.reused_tokens(share.id));
                    self.scheduler.remove(share.id);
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

impl Active {
    fn into_reply(self, finish_reason: FinishReason, cached_tokens: usize, now: f64) -> Reply {
        // Browsers coarsen their clocks, so a tiny model can take no time at all.
        let rate = |tokens: usize, ms: f64| tokens as f64 * 1000.0 / ms.max(0.005);
        let prefill_ms = self.first_token_at - self.scheduled_at.unwrap_or(self.requested_at);
        Reply {
            text: self.generation.text,
            tokens: self.generation.tokens,
            finish_reason,
            logprobs: self.generation.logprobs,
            prompt_tokens: self.prompt_tokens,
            cached_tokens,
            first_token_ms: self.first_token_at - self.requested_at,
            prefill_tokens_per_second: rate(self.prompt_tokens - cached_tokens, prefill_ms),
            decode_tokens_per_second: rate(self.samples - 1, now - self.first_token_at),
        }
    }
}
