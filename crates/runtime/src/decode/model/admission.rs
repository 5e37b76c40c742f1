//! Admission: validates new work (generation, or a KV cache transfer) and queues it.

use minnow_engine::{
    Result, Token, bail, ensure, error,
    generation::{Constraint, Generation},
    lora::{AdapterId, NO_ADAPTER},
    scheduler::{PrefixCaching, is_media_token},
    vision::Preprocessing,
};
use serde_json::json;

use super::{Model, RequestId};
use crate::{
    Input, LoadedModel, Request, SpeculationStats, Storage,
    chat::{
        Prefill,
        placeholders::no_projector,
        prompt::{PromptBuilder, text_limit},
        reply_format::ReplyFormat,
    },
    decode::{active_request::ActiveRequest, constraint::serialize_vocabulary},
    kv_store::KvTransfer,
    openai::ModelKind,
};

const MAX_WAITING: usize = 1024;

/// Enough tokens to hold a reasoning tag and the white space after it.
const PROMPT_END_TOKENS: usize = 12;

/// How much of a prefix an error quotes, before the token that its grammar refuses.
const SHOWN_PREFIX_TOKENS: usize = 12;

/// A request that has passed its checks, and that waits only for its grammar to be compiled.
pub struct Admitted {
    /// For a [`GrammarCompiler`](crate::GrammarCompiler), if the request is constrained.
    pub grammar: Option<String>,
    active: ActiveRequest,
    prompt: Vec<Token>,
    /// The prefilled answer, which the grammar must read before the first token is sampled.
    prefilled: Vec<Token>,
    prefix_caching: PrefixCaching,
}

impl Model {
    /// The most bytes of text in a prompt, or in a text to embed.
    pub fn text_limit(&self) -> usize {
        text_limit(&self.loaded)
    }

    pub(super) fn prompt_builder<'a>(&'a self, request: &'a Request) -> PromptBuilder<'a> {
        PromptBuilder { loaded: &self.loaded, vision: self.vision.as_ref(), request, unix_ms: (self.clock)() }
    }

    /// How to prepare a request's [pictures](Request::pictures). Without `image_tokens`, the limit suits the back end.
    pub fn preprocessing(&self, image_tokens: Option<usize>) -> Result<Preprocessing> {
        let vision = self.vision.as_ref().ok_or_else(no_projector)?;
        Ok(vision.preprocessing(image_tokens, self.loaded.placement.context_length))
    }

    /// The tokens that the model would be given, if no turn were dropped.
    pub fn prompt(&self, request: &Request) -> Result<Vec<Token>> {
        self.prompt_builder(request).full_prompt()
    }

    /// The same as text. For messages, it is what the chat template makes of them.
    pub fn render_prompt(&self, request: &Request) -> Result<String> {
        self.prompt_builder(request).text()
    }

    pub(super) fn prefix_caching(&self, request: &Request) -> Result<PrefixCaching> {
        Ok(PrefixCaching { is_enabled: request.cache_prompt, adapter: self.adapter(request)? })
    }

    pub(super) fn ensure_can_generate(&self) -> Result<()> {
        ModelKind::of(&self.loaded).ensure_is(ModelKind::Chat)?;
        self.ensure_queue_has_room()
    }

    fn adapter(&self, request: &Request) -> Result<AdapterId> {
        let Some(name) = &request.adapter else { return Ok(NO_ADAPTER) };
        let names = &self.loaded.adapters;
        let index = names.iter().position(|known| known == name);
        let unknown =
            || error!(InvalidArgument, "no adapter is named \"{name}\"; the model was loaded with {names:?}");
        index.map(|index| index as AdapterId + 1).ok_or_else(unknown)
    }

    fn ensure_queue_has_room(&self) -> Result<()> {
        ensure_room(self.scheduler.waiting())
    }

    /// Queues a request. Its `id` must not be that of one that is running.
    pub fn start(&mut self, id: RequestId, request: Request) -> Result<()> {
        let admitted = self.admit(id, request)?;
        let compile = |grammar: &String| {
            let compiler = self
                .compiler
                .as_mut()
                .ok_or_else(|| error!(Internal, "the host gave no grammar compiler"))?;
            compiler.compile(grammar, &|| grammar_vocabulary(&self.loaded))
        };
        let constraint = admitted.grammar.as_ref().map(compile).transpose()?;
        self.enqueue(admitted, constraint)
    }

    /// The vocabulary, serialised for a [`GrammarCompiler`](crate::GrammarCompiler).
    pub fn grammar_vocabulary(&self) -> Vec<u8> {
        grammar_vocabulary(&self.loaded)
    }

    /// The first half of [`start`](Self::start), for a host that compiles grammars on another thread.
    pub fn admit(&self, id: RequestId, request: Request) -> Result<Admitted> {
        let requested_at = (self.clock)();
        self.ensure_can_generate()?;
        let prefix_caching = self.prefix_caching(&request)?;
        let mut prompt = self.prompt_builder(&request).fit_to_context()?;
        let tokenizer = &self.loaded.tokenizer;
        let biased = request.settings.sampling.logit_bias.iter().map(|&(token, _)| token);
        tokenizer.check(biased).map_err(|error| error.within("logitBias"))?;
        let healing = (request.heals_tokens && request.continues_text())
            .then(|| prompt.start_healing(tokenizer))
            .flatten();

        let is_raw_prompt = !matches!(request.input, Input::Messages(_));
        let is_constrained = request.is_constrained();
        let style = self.loaded.template.as_ref().ok().map(|template| template.style);
        let prefill = request.prefill().zip(style);
        let prompt_end = match &prefill {
            Some((prefill, style)) => prefill.preceding_tag(style).into(),
            None => {
                let start = prompt.tokens.len().saturating_sub(PROMPT_END_TOKENS).max(prompt.text_start());
                tokenizer.decode(&prompt.tokens[start..])?
            }
        };
        let reply_format = ReplyFormat::new(&request, style.filter(|_| !is_raw_prompt), &prompt_end)?;
        // A grammar sees every byte of a token, so the first token's leading space must not be stripped.
        let keeps_leading_space = request.continues_text() || request.constraint.is_some();
        let mut settings = request.settings.clone();
        settings.sampling = request.sampling.apply_to(self.loaded.sampling.apply_to(settings.sampling));
        let room = self.loaded.placement.context_length - prompt.tokens.len();
        let mut text_tokens = prompt.tokens.clone();
        text_tokens.retain(|&token| !is_media_token(token));
        let mut generation = Generation::new(settings, tokenizer, &text_tokens, room, keeps_leading_space);
        if let Some(healing) = healing {
            generation.heal(healing, room);
        }
        if let Some(style) = style.filter(|_| !is_raw_prompt || is_constrained) {
            generation.visible_control_tokens = style.visible_control_tokens(tokenizer, is_constrained);
        }
        let grammar = is_constrained.then(|| reply_format.grammar()).transpose()?;
        let mut active = ActiveRequest::new(id, generation, reply_format, prompt.tokens.len(), requested_at);
        (active.dropped_messages, active.dropped_tokens) = (prompt.dropped_messages, prompt.dropped_tokens);
        active.speculation = self.speculator.as_ref().map(|_| SpeculationStats::default());
        let mut prefilled = Vec::new();
        match prefill {
            Some((prefill @ Prefill::Reasoning(_), style)) => active.continue_from(prefill, &style),
            Some((prefill @ Prefill::Answer(text), style)) if is_constrained => {
                active.continue_from(prefill, &style);
                prefilled = tokenizer.encode_continuation(text);
            }
            // With no grammar, nothing in the reply depends on how the answer began.
            _ => {}
        }
        if let Some(vision) = &self.vision {
            active.tiles = vision.locate(&prompt.tokens, request.pictures, request.cache_prompt);
        }
        Ok(Admitted { grammar, active, prompt: prompt.tokens, prefilled, prefix_caching })
    }

    /// The second half of [`start`](Self::start). `constraint` is what the request's grammar compiled to.
    pub fn enqueue(&mut self, admitted: Admitted, constraint: Option<Box<dyn Constraint>>) -> Result<()> {
        self.ensure_queue_has_room()?;
        let Admitted { mut active, prompt, prefilled, prefix_caching, .. } = admitted;
        if let Some(mut constraint) = constraint {
            for (index, &token) in prefilled.iter().enumerate() {
                if !constraint.allows(token)? {
                    let shown = &prefilled[index.saturating_sub(SHOWN_PREFIX_TOKENS)..=index];
                    let text = self.loaded.tokenizer.decode(shown)?;
                    bail!(
                        Schema,
                        "the prefix does not fit the schema, regex, grammar or tools, at the end of {}",
                        json!(text)
                    );
                }
                constraint.accept(token)?;
            }
            active.generation.constraint = Some(constraint);
        }
        self.scheduler.add(active.id, prompt, prefix_caching);
        self.scheduler.set_spans(active.id, std::mem::take(&mut active.tiles.spans));
        self.requests.push(active);
        Ok(())
    }

    /// Queues a save of the KV cache of a conversation that ends with a reply. Only what the prefix cache
    /// still holds is saved. It cannot be cancelled.
    pub fn start_saving(
        &mut self,
        id: RequestId,
        request: &Request,
        storage: Box<dyn Storage>,
    ) -> Result<()> {
        let transfer = KvTransfer::save(
            id,
            storage,
            self.prompt_builder(request).next_turn_prefix()?,
            self.adapter(request)?,
        );
        self.kv_transfers.push_back(transfer);
        Ok(())
    }

    /// Queues a restore of a saved KV cache. A file that is damaged, or from another model, restores no
    /// tokens.
    pub fn start_restoring(&mut self, id: RequestId, storage: Box<dyn Storage>) {
        self.kv_transfers.push_back(KvTransfer::restore(id, storage));
    }
}

pub(super) fn ensure_room(waiting: usize) -> Result<()> {
    ensure!(waiting < MAX_WAITING, Busy, "{MAX_WAITING} requests are already waiting; let some finish first");
    Ok(())
}

fn grammar_vocabulary(LoadedModel { tokenizer, template, .. }: &LoadedModel) -> Vec<u8> {
    let visible_control_tokens = template
        .as_ref()
        .map_or(Vec::new(), |template| template.style.visible_control_tokens(tokenizer, true));
    serialize_vocabulary(tokenizer, &visible_control_tokens)
}
