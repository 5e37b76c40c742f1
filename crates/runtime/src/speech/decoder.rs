//! Decodes one window: logits go in, and what to compute next comes out.
//!
//! The start token is computed alone first, so that no prompt sways the language or the probability that there is no
//! speech. The limits are those of OpenAI's decoder.

use std::mem;

use minnow_engine::{
    Result, Token, bail, ensure,
    generation::{TextStream, log_sum_exp},
    speech::Window,
    tokenizer::{Tokenizer, WhisperTokens},
};

use super::{
    Segment, TranscribeOptions, TranscriptState, WindowResult,
    attempt::{Attempt, Ending},
    languages::name_of,
    segments::{self, TimedTokens},
    transcript::seconds,
};

/// An attempt is poor below this mean log-probability, or above this compression ratio.
const MIN_AVG_LOGPROB: f32 = -1.0;
const MAX_COMPRESSION_RATIO: f32 = 2.4;

/// Above this, a poor attempt means that there was nothing to hear.
const MAX_NO_SPEECH_PROBABILITY: f32 = 0.6;

/// Temperatures go up to 1 in this many steps.
const TEMPERATURE_STEPS: f32 = 5.0;

/// Above this temperature the text is doubtful. It does not prompt the next window, and it is not worth trading for
/// repeats that every cooler attempt heard too, as in a chorus.
const MAX_TRUSTED_TEMPERATURE: f32 = 0.5;

/// Room for the special tokens of a prompt, and for a segment.
const MIN_CONTEXT: usize = 16;

pub enum Next {
    Append(Token),
    /// Decode the window from this prompt.
    Restart(Vec<Token>),
    Done(WindowResult),
}

pub struct WindowDecoder {
    special: WhisperTokens,
    options: TranscribeOptions,
    state: TranscriptState,
    samples: usize,
    ends_in_pause: bool,
    context_length: usize,
    /// The end of the caller's prompt.
    prompt: Vec<Token>,
    /// An index into the special tokens' languages. A model that knows only English has none.
    language: Option<usize>,
    no_speech_probability: f32,
    /// Absent until the start token has been computed.
    attempt: Option<Attempt>,
    poor_attempts: Vec<Attempt>,
}

impl WindowDecoder {
    pub fn new(
        tokenizer: &Tokenizer,
        context_length: usize,
        options: &TranscribeOptions,
        mut state: TranscriptState,
        window: &Window,
    ) -> Result<Self> {
        ensure!(context_length >= MIN_CONTEXT, InvalidArgument, "contextLength is too short to transcribe");
        tokenizer.check(state.previous.iter().copied())?;
        let special = WhisperTokens::find(tokenizer)?;
        let only_english = special.languages.is_empty();
        state.language = options.language.map(str::to_owned).or(state.language);
        let code = state.language.as_deref();
        let language = special.languages.iter().position(|known| Some(&known.0[..]) == code);
        if let Some(code) = code.filter(|&code| language.is_none() && !(only_english && code == "en")) {
            let known = if only_english { "; it knows only English" } else { "" };
            bail!(
                InvalidArgument,
                "this model does not know the language \"{code}\" ({}){known}",
                name_of(code)
            );
        }
        let room = prompt_room(context_length);
        let text = options.prompt.trim();
        let text = &text
            [text.floor_char_boundary(text.len().saturating_sub(room * tokenizer.longest_token_bytes))..];
        let prompt = if text.is_empty() { Vec::new() } else { tokenizer.encode(&format!(" {text}"), false) };
        Ok(Self {
            special,
            options: TranscribeOptions { prompt: String::new(), ..*options },
            state,
            samples: window.samples,
            ends_in_pause: window.ends_in_pause,
            context_length,
            prompt: last(&prompt, room).into(),
            language,
            no_speech_probability: 0.0,
            attempt: None,
            poor_attempts: Vec::new(),
        })
    }

    /// The window's first prompt.
    pub fn start_token(&self) -> Token {
        self.special.start
    }

    /// The result if the window has no speech.
    pub fn silence(&mut self) -> WindowResult {
        self.state.previous.clear();
        self.result(String::new(), Vec::new(), self.samples)
    }

    /// Takes the logits that follow the tokens so far.
    pub fn advance(&mut self, logits: &mut [f32], tokenizer: &Tokenizer) -> Result<Next> {
        ensure!(
            logits.iter().fold(true, |finite, logit| finite & logit.is_finite()),
            CorruptModel,
            "the model's output is not finite, so its weights are damaged; download it again"
        );
        let Some(mut attempt) = self.attempt.take() else {
            self.no_speech_probability =
                (logits[self.special.no_speech as usize] - log_sum_exp(logits)).exp();
            self.language = self.language.or_else(|| self.detect_language(logits));
            return Ok(self.start_attempt());
        };
        if let Some(token) = attempt.advance(logits, &self.special, self.samples) {
            self.attempt = Some(attempt);
            return Ok(Next::Append(token));
        }
        Ok(self.judge(attempt, tokenizer))
    }

    /// Whisper takes most noise for Nynorsk, and then makes up a video's closing words. So that language has to be
    /// asked for.
    fn detect_language(&self, logits: &[f32]) -> Option<usize> {
        let candidates = self.special.languages.iter().enumerate().filter(|(_, (code, _))| code != "nn");
        let scored = candidates.map(|(index, &(_, token))| (index, logits[token as usize]));
        scored.max_by(|a, b| a.1.total_cmp(&b.1)).map(|(index, _)| index)
    }

    /// That of the next attempt.
    fn temperature(&self) -> f32 {
        self.options.temperature + self.poor_attempts.len() as f32 / TEMPERATURE_STEPS
    }

    fn start_attempt(&mut self) -> Next {
        let special = &self.special;
        // Earlier text is what most often leads into a loop, so only the first attempt has it.
        let room = if self.poor_attempts.is_empty() {
            prompt_room(self.context_length) - self.prompt.len()
        } else {
            0
        };
        let mut prompt = [&self.prompt, last(&self.state.previous, room)].concat();
        if !prompt.is_empty() {
            prompt.insert(0, special.previous);
        }
        prompt.push(special.start);
        if let Some(language) = self.language {
            let task = if self.options.translate { special.translate } else { special.transcribe };
            prompt.extend([special.languages[language].1, task]);
        }
        let max_tokens = (self.context_length / 2).min(self.context_length - prompt.len());
        // The seed is fixed, so that the same audio always gives the same text.
        self.attempt = Some(Attempt::new(self.temperature(), self.poor_attempts.len() as u64, max_tokens));
        Next::Restart(prompt)
    }

    /// Takes an attempt that has ended. If all are poor, the likeliest is used, and one that loops comes last.
    fn judge(&mut self, attempt: Attempt, tokenizer: &Tokenizer) -> Next {
        let loops = |attempt: &Attempt| attempt.ending == Some(Ending::Loop);
        let is_unlikely = attempt.avg_logprob() < MIN_AVG_LOGPROB;
        if self.no_speech_probability > MAX_NO_SPEECH_PROBABILITY && (is_unlikely || loops(&attempt)) {
            return Next::Done(self.silence());
        }
        let is_broken = is_unlikely || loops(&attempt);
        if !is_broken && attempt.compression_ratio(tokenizer, &self.special) <= MAX_COMPRESSION_RATIO {
            return Next::Done(self.transcribe(&attempt, tokenizer));
        }
        self.poor_attempts.push(attempt);
        if self.options.fallback
            && self.temperature() <= if is_broken { 1.0 } else { MAX_TRUSTED_TEMPERATURE }
        {
            return self.start_attempt();
        }
        let rank = |attempt: &Attempt| (!loops(attempt), attempt.avg_logprob());
        let attempts = mem::take(&mut self.poor_attempts);
        let best = attempts
            .iter()
            .fold(&attempts[0], |best, other| if rank(other) > rank(best) { other } else { best });
        Next::Done(self.transcribe(best, tokenizer))
    }

    fn transcribe(&mut self, attempt: &Attempt, tokenizer: &Tokenizer) -> WindowResult {
        let is_whole = attempt.ending == Some(Ending::Natural);
        let (timed, advance) =
            segments::cut((&attempt.tokens, is_whole), (self.samples, self.ends_in_pause), &self.special);
        let rounded = |measure: f32| (f64::from(measure) * 1e4).round() / 1e4;
        let measures = Segment {
            temperature: rounded(attempt.temperature),
            avg_logprob: rounded(attempt.avg_logprob()),
            compression_ratio: rounded(attempt.compression_ratio(tokenizer, &self.special)),
            no_speech_probability: rounded(self.no_speech_probability),
            ..Segment::default()
        };
        // One stream serves all the segments, so that a character that a timestamp splits comes out whole.
        let mut stream = TextStream::new(Vec::new());
        let (mut window_text, mut segments) = (String::new(), Vec::new());
        for TimedTokens { samples, tokens } in timed {
            let mut text = String::new();
            for &token in tokens.iter().filter(|&&token| token < self.special.end) {
                stream.push(tokenizer.piece(token), &mut text);
            }
            // Noise often comes out as a lone full stop.
            if text.trim().bytes().all(|byte| byte.is_ascii_punctuation() || byte == b' ') {
                continue;
            }
            let [start, end] = [samples.start, samples.end].map(|at| seconds(self.state.offset + at as u64));
            segments.push(Segment {
                start,
                end,
                text: text.trim().into(),
                tokens: tokens.into(),
                ..measures
            });
            window_text += &text;
            self.state.previous.extend(tokens);
        }
        let kept =
            if attempt.temperature > MAX_TRUSTED_TEMPERATURE { 0 } else { prompt_room(self.context_length) };
        self.state.previous = last(&self.state.previous, kept).into();
        if !segments.is_empty() {
            self.state.language =
                Some(self.language.map_or("en", |index| &self.special.languages[index].0).into());
        }
        self.result(window_text.trim_end().into(), segments, advance)
    }

    fn result(&mut self, text: String, segments: Vec<Segment>, advance: usize) -> WindowResult {
        self.state.offset += advance as u64;
        WindowResult { text, segments, advance, state: mem::take(&mut self.state) }
    }
}

/// Earlier text may take half of the context, with the token that marks it.
fn prompt_room(context_length: usize) -> usize {
    context_length / 2 - 1
}

fn last(tokens: &[Token], count: usize) -> &[Token] {
    &tokens[tokens.len().saturating_sub(count)..]
}
