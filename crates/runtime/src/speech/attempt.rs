//! One attempt at a window's text, and the measures of how well it went.

use miniz_oxide::{
    DataFormat,
    deflate::core::{CompressionStrategy, CompressorOxide, TDEFLFlush, compress_to_output},
};
use minnow_engine::{
    Token,
    generation::{Sampler, SamplerConfig, log_sum_exp},
    tokenizer::{Tokenizer, WhisperTokens},
};

use super::{logit_rules, segments::timestamp_samples};

/// Tokens are in a loop once they repeat this many times, and for at least the first of these lengths. The second
/// length is more than anyone says in a segment, so it needs fewer repeats.
const LOOP_REPEATS: usize = 8;
const MIN_LOOP_TOKENS: usize = 32;
const MAX_LOOP_TOKENS: usize = 128;
const MAX_LOOP_PERIOD: usize = MAX_LOOP_TOKENS / 3;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Ending {
    /// The end token, or a timestamp at the end of the audio.
    Natural,
    Length,
    /// The tokens fell into a loop, of which one turn is kept.
    Loop,
}

pub struct Attempt {
    sampler: Sampler,
    pub temperature: f32,
    /// Without the end token.
    pub tokens: Vec<Token>,
    max_tokens: usize,
    logprob_sum: f32,
    sampled: usize,
    pub ending: Option<Ending>,
}

impl Attempt {
    pub fn new(temperature: f32, seed: u64, max_tokens: usize) -> Self {
        let config = SamplerConfig { temperature, seed, top_k: 0, top_p: 1.0, ..SamplerConfig::default() };
        let sampler = Sampler::new(config, &[]);
        Self {
            sampler,
            temperature,
            tokens: Vec::new(),
            max_tokens,
            logprob_sum: 0.0,
            sampled: 0,
            ending: None,
        }
    }

    /// Samples from finite logits, for a window of `samples`. Returns the token to compute next, unless it has ended.
    pub fn advance(&mut self, logits: &mut [f32], special: &WhisperTokens, samples: usize) -> Option<Token> {
        logit_rules::apply(logits, &self.tokens, special);
        let token = self.sampler.sample(logits);
        self.sampler.accept(token);
        self.logprob_sum += logits[token as usize] - log_sum_exp(logits);
        self.sampled += 1;
        self.tokens.extend((token != special.end).then_some(token));
        if token == special.end || timestamp_samples(token, special).is_some_and(|time| time >= samples) {
            self.ending = Some(Ending::Natural);
        } else if let Some(repeated) = repeated_tokens(&self.tokens) {
            self.tokens.truncate(self.tokens.len() - repeated);
            self.ending = Some(Ending::Loop);
        } else if self.tokens.len() >= self.max_tokens {
            self.ending = Some(Ending::Length);
        }
        self.ending.is_none().then_some(token)
    }

    pub fn avg_logprob(&self) -> f32 {
        self.logprob_sum / self.sampled as f32
    }

    /// Text that repeats itself compresses well, even where timestamps part the repeats.
    pub fn compression_ratio(&self, tokenizer: &Tokenizer, special: &WhisperTokens) -> f32 {
        let text = self.tokens.iter().filter(|&&token| token < special.end);
        let bytes = Vec::from_iter(text.flat_map(|&token| tokenizer.piece(token)).copied());
        let bytes = bytes.trim_ascii();
        bytes.len() as f32 / zlib_size(bytes) as f32
    }
}

/// At zlib's default settings, with which OpenAI chose its limit on the compression ratio. zlib takes the shorter of the
/// fixed Huffman codes and its own, and in a text this short that matters.
fn zlib_size(bytes: &[u8]) -> usize {
    let [fixed, own] = [CompressionStrategy::Fixed, CompressionStrategy::Default].map(|strategy| {
        let mut compressor = CompressorOxide::with_params(DataFormat::Zlib, 6, strategy, 15);
        let mut size = 0;
        compress_to_output(&mut compressor, bytes, TDEFLFlush::Finish, |piece| {
            size += piece.len();
            true
        });
        size
    });
    fixed.min(own)
}

/// If the tokens end in a loop, how many come after its first turn.
fn repeated_tokens(tokens: &[Token]) -> Option<usize> {
    (1..=MAX_LOOP_PERIOD).find_map(|period| {
        let length = (LOOP_REPEATS * period).clamp(MIN_LOOP_TOKENS, MAX_LOOP_TOKENS);
        let tail = &tokens[tokens.len().checked_sub(length)?..];
        (tail[period..] == tail[..length - period]).then_some(length - period)
    })
}
