//! Finds Whisper's special tokens, which prompt its decoder and mark times in what it writes.

use alloc::{collections::BTreeSet, format, string::String, vec, vec::Vec};

use super::Tokenizer;
use crate::{Result, Token, ensure, error};

/// The English-only models have GPT-2's vocabulary. They have the language tokens too, but were not trained on them.
const GPT2_END: Token = 50_256;

/// What starts a speaker's tag or a note such as `[MUSIC]`. OpenAI's decoder suppresses each that is one token, with
/// or without a space before it.
const NON_SPEECH_SYMBOLS: &str = r##"" # ( ) * + / : ; < = > @ [ \ ] ^ _ ` { | } ~ 「 」 『 』 << >> <<< >>> -- --- -( -[ (' (" (( )) ((( ))) [[ ]] {{ }} ♪♪ ♪♪♪"##;

/// Of these it suppresses the first token, however many there are.
const MUSICAL_SYMBOLS: &str = "♩ ♪ ♫ ♬ ♭ ♮ ♯";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct WhisperTokens {
    /// Every token below it is text, and none from it on.
    pub end: Token,
    pub start: Token,
    pub translate: Token,
    pub transcribe: Token,
    /// Goes before the text that came before the window.
    pub previous: Token,
    pub no_speech: Token,
    pub no_timestamps: Token,
    /// The start of the window. Each later token of the vocabulary is 0.02 seconds after the one before.
    pub first_timestamp: Token,
    /// Each language's code, such as `en`, with its token. Empty for an English-only model.
    pub languages: Vec<(String, Token)>,
    /// Tokens that are never sampled, in order: symbols that are not speech, and those that only a prompt has.
    pub suppressed: Vec<Token>,
}

impl WhisperTokens {
    #[inline(never)]
    pub fn find(tokenizer: &Tokenizer) -> Result<Self> {
        let named = |name: &str| {
            let found = tokenizer.vocabulary.find(format!("<|{name}|>").as_bytes());
            found.ok_or_else(|| error!(UnsupportedModel, "the vocabulary lacks Whisper's token <|{name}|>"))
        };
        let end = named("endoftext")?;
        let start = named("startoftranscript")?;
        let translate = named("translate")?;
        let transcribe = named("transcribe")?;
        let previous = named("startofprev")?;
        let no_speech = named("nospeech").or_else(|error| named("nocaptions").map_err(|_| error))?;
        let no_timestamps = named("notimestamps")?;
        // Older checkpoints have rows for the timestamps, but no tokens to find them by.
        let first_timestamp = no_timestamps + 1;
        ensure!(
            [end, start, translate, transcribe, previous, no_speech, no_timestamps].is_sorted()
                && (first_timestamp as usize) < tokenizer.len(),
            UnsupportedModel,
            "the vocabulary does not end in Whisper's special tokens and timestamps, in their order"
        );
        let language = |token| {
            let code = str::from_utf8(tokenizer.piece(token)).ok()?.strip_prefix("<|")?.strip_suffix("|>")?;
            Some((code.into(), token))
        };
        let languages = (start + 1..translate).filter(|_| end != GPT2_END).filter_map(language).collect();

        let listed = &tokenizer.suppressed_tokens;
        let symbols = if listed.is_empty() { non_speech_tokens(tokenizer) } else { listed.clone() };
        let symbols = BTreeSet::from_iter(symbols);
        let suppressed = symbols.range(..end).copied().chain(end + 1..first_timestamp).collect();
        Ok(Self {
            end,
            start,
            translate,
            transcribe,
            previous,
            no_speech,
            no_timestamps,
            first_timestamp,
            languages,
            suppressed,
        })
    }
}

/// What OpenAI's checkpoints list as `suppress_tokens`. whisper.cpp's files have no such list.
fn non_speech_tokens(tokenizer: &Tokenizer) -> Vec<Token> {
    // A hyphen or an apostrophe may be inside a word, but may not start one.
    let mut texts = vec![(String::from(" -"), true), (String::from(" '"), true)];
    for (symbols, is_any_length) in [(NON_SPEECH_SYMBOLS, false), (MUSICAL_SYMBOLS, true)] {
        for symbol in symbols.split(' ') {
            texts.extend([(symbol.into(), is_any_length), (format!(" {symbol}"), is_any_length)]);
        }
    }
    let first_token = |(text, is_any_length): (String, bool)| {
        let tokens = tokenizer.encode(&text, false);
        tokens.first().copied().filter(|_| is_any_length || tokens.len() == 1)
    };
    texts.into_iter().filter_map(first_token).collect()
}
