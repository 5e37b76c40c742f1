//! Checks new work, and queues it.

use minnow_engine::{
    Result, Token,
    adapter::{AdapterId, NO_ADAPTER},
    ensure, error,
    generation::{Constraint, Generation},
    scheduler::Reuse,
};

use super::{Model, RequestId};
use crate::{
    EmbedOptions, Input, Parts, Request, Storage,
    active::Active,
    layout::{Layout, vocabulary},
    prompt::{Prompter, text_limit, too_much_text},
    reply::Guesses,
    saved::Transfer,
};

const MAX_WAITING: usize = 1024;

/// Enough to hold what opens or closes reasoning, and the white space after it.
const PROMPT_END_TOKENS: usize = 12;

/// A request that has passed its checks, and that waits only for its grammar to be compiled.
pub struct Admitted {
    /// For a [`Compiler`](crate::Compiler), if the request is constrained.
    pub grammar: Option<String>,
    active: Active,
    prompt: Vec<Token>,
    reuse: Reuse,
}

impl Model {
    /// The most bytes of text in a prompt, or in a text to embed.
    pub fn text_limit(&self) -> usize {
        text_limit(&self.parts)
    }

    fn prompter<'a>(&'a self, request: &'a Request) -> Prompter<'a> {
        Prompter { parts: &self.parts, request, unix_ms: (self.clock)() }
    }

    /// The tokens that the model would be given, if no turn were dropped.
    pub fn prompt(&self, request: &Request) -> Result<Vec<Token>> {
        self.prompter(request).whole()
    }

    fn adapter(&self, request: &Request) -> Result<AdapterId> {
        let (Some(name), loaded) = (&request.adapter, &self.parts.adapters) else { return Ok(NO_ADAPTER) };
        let index = loaded.iter().position(|known| known == name);
        let unknown = || {
            error!(InvalidArgument, "no adapter is named \"{name}\"; the model was loaded with {loaded:?}")
        };
        index.map(|index| index as AdapterId + 1).ok_or_else(unknown)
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
        let admitted = self.admit(id, request)?;
        let compile = |grammar: &String| {
            let compiler = self
                .compiler
                .as_mut()
                .ok_or_else(|| error!(Internal, "the host gave no grammar compiler"))?;
            compiler.compile(grammar, &|| grammar_vocabulary(&self.parts))
        };
        let constraint = admitted.grammar.as_ref().map(compile).transpose()?;
        self.enqueue(admitted, constraint)
    }

    /// What a grammar compiler must know of the tokens.
    pub fn grammar_vocabulary(&self) -> Vec<u8> {
        grammar_vocabulary(&self.parts)
    }

    /// The first half of [`start`](Self::start), for a host that compiles grammars on another thread.
    pub fn admit(&self, id: RequestId, request: Request) -> Result<Admitted> {
        let requested_at = (self.clock)();
        ensure!(
            self.parts.pooling.is_none(),
            UnsupportedModel,
            "this model makes embeddings, and cannot generate text; use embed"
        );
        self.ensure_room()?;
        let (adapter, (prompt, dropped_messages)) =
            (self.adapter(&request)?, self.prompter(&request).fitted()?);
        let (tokenizer, context_length) = (&self.parts.tokenizer, self.parts.placement.context_length);
        let biased = request.settings.sampling.logit_bias.iter().map(|&(token, _)| token);
        tokenizer.check(biased).map_err(|error| error.within("logitBias"))?;

        let (continues, is_constrained) =
            (!matches!(request.input, Input::Messages(_)), request.is_constrained());
        let style = self.parts.template.as_ref().ok().map(|template| template.style);
        let prompt_end = tokenizer.decode(&prompt[prompt.len().saturating_sub(PROMPT_END_TOKENS)..])?;
        let layout = Layout::new(&request, style.filter(|_| !continues), &prompt_end)?;
        // A grammar sees every byte of a token, so none may be dropped.
        let keeps_space = continues || request.shape.is_some();
        let mut settings = request.settings;
        settings.sampling = request.sampling.over(self.parts.sampling.over(settings.sampling));
        let mut generation =
            Generation::new(settings, tokenizer, &prompt, context_length - prompt.len(), keeps_space);
        if let Some(style) = style.filter(|_| !continues || is_constrained) {
            generation.markers = style.markers(tokenizer, is_constrained);
        }
        let grammar = is_constrained.then(|| layout.grammar()).transpose()?;
        let mut active = Active::new(id, generation, layout, prompt.len(), requested_at);
        (active.dropped_messages, active.guesses) =
            (dropped_messages, self.speculator.as_ref().map(|_| Guesses::default()));
        Ok(Admitted { grammar, active, prompt, reuse: Reuse { shares_pages: request.cache_prompt, adapter } })
    }

    /// The second half of [`start`](Self::start). `constraint` is what the request's grammar compiled to.
    pub fn enqueue(&mut self, admitted: Admitted, constraint: Option<Box<dyn Constraint>>) -> Result<()> {
        self.ensure_room()?;
        let Admitted { mut active, prompt, reuse, .. } = admitted;
        active.generation.constraint = constraint;
        self.scheduler.add(active.id, prompt, reuse);
        self.requests.push(active);
        Ok(())
    }

    /// Queues the saving of what the cache has of a conversation, which ends with a reply. It cannot be cancelled.
    pub fn start_saving(
        &mut self,
        id: RequestId,
        request: &Request,
        storage: Box<dyn Storage>,
    ) -> Result<()> {
        let transfer =
            Transfer::save(id, storage, self.prompter(request).next_turn()?, self.adapter(request)?);
        self.transfers.push_back(transfer);
        Ok(())
    }

    /// Queues the restoring of a saved cache. One that is damaged, or from another model, restores no tokens.
    pub fn start_restoring(&mut self, id: RequestId, storage: Box<dyn Storage>) {
        self.transfers.push_back(Transfer::restore(id, storage));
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
        if text.len() > self.text_limit() && !options.truncate {
            return Err(too_much_text(&self.parts));
        }
        let mut tokens = tokenizer.encode_document(&text[..text.floor_char_boundary(self.text_limit())]);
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
        self.scheduler.add(id, tokens, Reuse::with(NO_ADAPTER));
        Ok(())
    }
}

fn grammar_vocabulary(Parts { tokenizer, template, .. }: &Parts) -> Vec<u8> {
    let markers = template.as_ref().map_or(Vec::new(), |template| template.style.markers(tokenizer, true));
    vocabulary(tokenizer, &markers)
}
