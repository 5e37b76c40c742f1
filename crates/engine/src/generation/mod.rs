//! One reply in the making: logits go in, tokens and text come out.

mod random;
mod sampler;
mod text;

use alloc::{string::String, vec::Vec};

pub use random::Random;
pub use sampler::{Choice, Sampler, Sampling, TokenLogprobs, log_normaliser, most_likely};
pub use text::TextStream;

use crate::{Result, Token, ensure, tokenizer::Tokenizer};

#[derive(Clone, Debug, Default)]
pub struct Settings {
    pub sampling: Sampling,
    /// Without it, the reply may fill the context.
    pub max_tokens: Option<usize>,
    pub stop: Vec<String>,
    /// End tokens are never sampled.
    pub ignore_eos: bool,
    /// How many alternatives to report beside each token.
    pub logprobs: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FinishReason {
    Stop,
    Length,
}

pub struct Generation {
    sampler: Sampler,
    stream: TextStream,
    max_tokens: usize,
    alternatives: Option<usize>,
    /// Whether to drop the space that SentencePiece puts before a text's first word.
    strips_space: bool,
    pub text: String,
    pub tokens: Vec<Token>,
    pub logprobs: Option<Vec<TokenLogprobs>>,
}

impl Generation {
    /// `room` is how many tokens the context has left. A reply that `continues` its prompt keeps a leading space.
    pub fn new(
        settings: Settings,
        tokenizer: &Tokenizer,
        prompt: &[Token],
        room: usize,
        continues: bool,
    ) -> Self {
        let mut sampling = settings.sampling;
        if settings.ignore_eos {
            sampling
                .logit_bias
                .extend(tokenizer.end_tokens().iter().map(|&token| (token, f32::NEG_INFINITY)));
        }
        Self {
            sampler: Sampler::new(sampling, prompt),
            stream: TextStream::new(settings.stop),
            max_tokens: settings.max_tokens.unwrap_or(room).min(room),
            alternatives: settings.logprobs,
            strips_space: !continues && tokenizer.adds_space_prefix(),
            text: String::new(),
            tokens: Vec::new(),
            logprobs: settings.logprobs.map(|_| Vec::new()),
        }
    }

    /// How a back end may choose the token after `ahead` more, if there is to be one and it needs no logits here.
    pub fn choice(&self, tokenizer: &Tokenizer, ahead: usize) -> Option<Choice> {
        let suits = self.alternatives.is_none() && self.tokens.len() + ahead < self.max_tokens;
        self.sampler.choice(tokenizer.len(), ahead).filter(|_| suits)
    }

    /// Samples a token, and [accepts](Self::accept) it.
    pub fn advance(&mut self, logits: &mut [f32], tokenizer: &Tokenizer) -> Result<Option<FinishReason>> {
        if !logits.iter().fold(true, |finite, logit| finite & logit.is_finite()) {
            return self.accept(Choice::NOT_FINITE, tokenizer);
        }
        // Some models pad their output past the vocabulary.
        let logits = &mut logits[..tokenizer.len()];
        let unbiased = self.alternatives.map(|count| (logits.to_vec(), count));
        let token = self.sampler.choose(logits);
        let finish = self.accept(token, tokenizer)?;
        if let (Some(all), Some((logits, count))) = (&mut self.logprobs, unbiased)
            && all.len() < self.tokens.len()
        {
            all.push(TokenLogprobs::new(&logits, token, count));
        }
        Ok(finish)
    }

    /// Unless the reply has finished, the last of `tokens` is then the one to compute next.
    pub fn accept(&mut self, token: Token, tokenizer: &Tokenizer) -> Result<Option<FinishReason>> {
        ensure!(
            token != Choice::NO_CANDIDATE,
            InvalidArgument,
            "logitBias and ignoreEos leave no token to choose"
        );
        ensure!(
            (token as usize) < tokenizer.len(),
            CorruptModel,
            "the model's output is not finite, so its weights are damaged; download it again"
        );
        self.sampler.record(token);
        let finish = if tokenizer.end_tokens().contains(&token) {
            Some(FinishReason::Stop)
        } else {
            self.tokens.push(token);
            let mut piece = if tokenizer.is_control(token) { &[] } else { tokenizer.piece(token) };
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
