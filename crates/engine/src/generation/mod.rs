//! The generation of one reply: sampling, constrained decoding, log-probabilities and stop conditions. Logits
//! go in, and tokens and text come out.

mod device;
mod healing;
mod sampler;
mod text;

use alloc::{boxed::Box, string::String, vec::Vec};

pub use healing::{HealingProgress, TokenHealing};
pub use sampler::{Sampler, SamplerConfig, TokenLogprobs, log_sum_exp, top_k_logits};
pub use text::TextStream;

use crate::{Result, Token, ensure, sampling::SamplingParams, tokenizer::Tokenizer};

/// The largest top-k for which tokens are checked against a constraint one by one, without computing its
/// mask.
const MAX_CHECKED_TOKENS: usize = 64;

/// A draft token's confidence is its probability among this many of the most likely tokens.
const DRAFT_ALTERNATIVES: usize = 8;

#[derive(Clone, Debug, Default)]
pub struct GenerationConfig {
    pub sampling: SamplerConfig,
    /// Without it, the reply may fill the context.
    pub max_tokens: Option<usize>,
    pub stop: Vec<String>,
    /// End tokens are never sampled.
    pub ignore_eos: bool,
    /// How many alternatives to report beside each token.
    pub logprobs: Option<usize>,
}

/// Constrained decoding: keeps a reply inside a grammar.
pub trait Constraint {
    fn allows(&mut self, token: Token) -> Result<bool>;
    /// A bit for each token that may come next, from the lowest bit of the first word.
    fn mask(&mut self) -> Result<Vec<u32>>;
    fn accept(&mut self, token: Token) -> Result<()>;
    /// Text that must come next, or nearly must. It is a source of draft tokens.
    fn forced_text(&mut self) -> String {
        String::new()
    }
    /// Says that the reply so far ends with `json`, the start of a value for the grammar's schema with this
    /// index. Until the next `accept`, `allows` and `mask` then also ban duplicate keys and set members.
    fn observe_json(&mut self, _schema: usize, _json: &str) {}
    /// Checks a whole value against the grammar's schema with this index, since a mask cannot express every
    /// keyword.
    fn validate_json(&mut self, _schema: usize, _json: &str) -> Result<()> {
        Ok(())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FinishReason {
    /// An end token.
    End,
    /// A stop string.
    Stop,
    Length,
}

/// The state of one reply.
pub struct Generation {
    sampler: Sampler,
    stream: TextStream,
    max_tokens: usize,
    top_logprobs: Option<usize>,
    /// Whether to drop the space that SentencePiece puts before a text's first word.
    strips_space: bool,
    pub constraint: Option<Box<dyn Constraint>>,
    /// Set while the constraint allows nearly every token. Checking the top-k tokens is then quicker than
    /// computing a mask.
    pub is_permissive: bool,
    /// The control tokens whose text appears in the reply. Other control tokens are hidden.
    pub visible_control_tokens: Vec<Token>,
    /// [`advance`](Self::advance) takes these as the reply's first tokens, whatever the logits say.
    pub forced_tokens: Vec<Token>,
    pub healing: HealingProgress,
    pub text: String,
    pub tokens: Vec<Token>,
    pub logprobs: Option<Vec<TokenLogprobs>>,
}

impl Generation {
    /// `room` is how many tokens the context has left. A reply that `continues` its prompt keeps a leading space.
    pub fn new(
        settings: GenerationConfig,
        tokenizer: &Tokenizer,
        prompt: &[Token],
        room: usize,
        continues: bool,
    ) -> Self {
        let mut sampling = settings.sampling;
        let ignored_ends = tokenizer.end_tokens().iter().filter(|_| settings.ignore_eos);
        let banned = ignored_ends.chain(&tokenizer.suppressed_tokens);
        sampling.logit_bias.extend(banned.map(|&token| (token, f32::NEG_INFINITY)));
        Self {
            sampler: Sampler::new(sampling, prompt),
            stream: TextStream::new(settings.stop),
            max_tokens: settings.max_tokens.unwrap_or(room).min(room),
            top_logprobs: settings.logprobs,
            strips_space: !continues && tokenizer.adds_space_prefix(),
            constraint: None,
            is_permissive: false,
            visible_control_tokens: Vec::new(),
            forced_tokens: Vec::new(),
            healing: HealingProgress::default(),
            text: String::new(),
            tokens: Vec::new(),
            logprobs: settings.logprobs.map(|_| Vec::new()),
        }
    }

    pub fn tokens_left(&self) -> usize {
        self.max_tokens - self.tokens.len()
    }

    /// Speculative decoding: samples from a draft model's logits the token that comes `ahead` tokens after
    /// the next, and returns it with its confidence. It uses the random number that the
    /// target model will use at that position, so models that agree give the same token.
    pub fn sample_draft_token(&self, logits: &mut [f32], ahead: usize) -> Option<(Token, f32)> {
        self.sampler.apply_penalties(logits);
        let token = self.sampler.sample_penalised(logits, ahead);
        let top = top_k_logits(logits, DRAFT_ALTERNATIVES);
        let chosen = logits.get(token as usize)?;
        Some((token, top.iter().map(|entry| libm::expf(entry.1 - chosen)).sum::<f32>().recip()))
    }

    fn sample(&mut self, logits: &mut [f32]) -> Result<Token> {
        let Some(constraint) = &mut self.constraint else { return Ok(self.sampler.sample(logits)) };
        self.sampler.apply_penalties(logits);
        // The mask applies before top-k and top-p, so it can be skipped only if it bans none of the top-k
        // tokens. Sampling first, and again after a rejection, would give a different distribution.
        let top_k = self.is_permissive.then(|| self.sampler.top_k(logits, MAX_CHECKED_TOKENS)).flatten();
        let mut needs_mask = top_k.is_none();
        for (token, _) in top_k.into_iter().flatten() {
            needs_mask = needs_mask || !constraint.allows(token)?;
        }
        if needs_mask {
            for (logits, word) in logits.chunks_mut(32).zip(constraint.mask()?) {
                match word {
                    u32::MAX => {}
                    0 => logits.fill(f32::NEG_INFINITY),
                    _ => {
                        let banned = logits.iter_mut().enumerate().filter(|(bit, _)| word >> bit & 1 == 0);
                        banned.for_each(|(_, logit)| *logit = f32::NEG_INFINITY);
                    }
                }
            }
        }
        let token = self.sampler.sample_penalised(logits, 0);
        self.force(token)
    }

    /// Takes a token that was chosen elsewhere in place of a sampled one. It must then be
    /// [accepted](Self::accept).
    pub fn force(&mut self, token: Token) -> Result<Token> {
        let Some(constraint) = &mut self.constraint else { return Ok(token) };
        ensure!(
            token != SamplingParams::NO_CANDIDATE,
            Schema,
            "logitBias or the vocabulary leaves no token that fits"
        );
        constraint.accept(token).map(|()| token)
    }

    /// Samples a token, and [accepts](Self::accept) it.
    pub fn advance(&mut self, logits: &mut [f32], tokenizer: &Tokenizer) -> Result<Option<FinishReason>> {
        if !logits.iter().fold(true, |finite, logit| finite & logit.is_finite()) {
            return self.accept(SamplingParams::NOT_FINITE, tokenizer);
        }
        // Some models pad their output past the vocabulary.
        let logits = &mut logits[..tokenizer.len()];
        let raw_logits = self.top_logprobs.map(|count| (logits.to_vec(), count));
        let token = match self.forced_tokens.get(self.tokens.len()) {
            Some(&token) => self.force(token)?,
            None => self.sample(logits)?,
        };
        let finish = self.accept(token, tokenizer)?;
        if let (Some(all), Some((logits, count))) = (&mut self.logprobs, raw_logits)
            && all.len() < self.tokens.len()
        {
            all.push(TokenLogprobs::new(&logits, token, count));
        }
        Ok(finish)
    }

    /// Appends a sampled token, and checks the stop conditions. Unless the reply has finished, the last of
    /// `tokens` is then the one to compute next.
    pub fn accept(&mut self, token: Token, tokenizer: &Tokenizer) -> Result<Option<FinishReason>> {
        ensure!(
            token != SamplingParams::NO_CANDIDATE,
            InvalidArgument,
            "logitBias and ignoreEos leave no token to choose"
        );
        ensure!(
            (token as usize) < tokenizer.len(),
            CorruptModel,
            "the model's output is not finite, so its weights are damaged; download it again"
        );
        self.sampler.accept(token);
        let finish = if tokenizer.end_tokens().contains(&token) {
            Some(FinishReason::End)
        } else {
            self.tokens.push(token);
            let is_hidden = tokenizer.is_control(token) && !self.visible_control_tokens.contains(&token);
            let mut piece = if is_hidden { &[] } else { self.skip_healed(tokenizer.piece(token)) };
            if self.strips_space && self.tokens.len() == 1 {
                piece = piece.strip_prefix(b" ").unwrap_or(piece);
            }
            if self.stream.push(piece, &mut self.text) {
                return Ok(Some(FinishReason::Stop));
            }
            (self.tokens.len() >= self.max_tokens).then_some(FinishReason::Length)
        };
        if finish.is_some() {
            self.stream.finish(&mut self.text);
        }
        Ok(finish)
    }
}
