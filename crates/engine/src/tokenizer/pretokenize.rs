//! Splits text into the words that BPE merges within. Each scanner stands for a regular expression,
//! and gives the length of its match at the start of the text, or 0.

use unicode_properties::{GeneralCategoryGroup, UnicodeGeneralCategory};

use crate::{Result, error};

type Scanner = fn(&str) -> usize;

pub struct PreTokenizer {
    /// Its names in `tokenizer.ggml.pre`. The first is the one to write.
    pub names: &'static [&'static str],
    /// Each stage splits the pieces of the one before, at its matches.
    stages: &'static [(&'static str, Scanner)],
    /// Whether a word that is in the vocabulary skips merging.
    pub prefers_whole_words: bool,
    pub(super) adds_bos: bool,
}

const DIGIT: (&str, Scanner) = (r"\p{N}", |text| run(text, 1, is_number));
const GPT2: (&str, Scanner) =
    (r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+", gpt2);
const LLAMA3: (&str, Scanner) = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    |text| gpt4(text, 3),
);
const QWEN2: (&str, Scanner) = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    |text| gpt4(text, 1),
);

impl PreTokenizer {
    pub const ALL: &[Self] = &[
        Self {
            names: &["gpt-2", "phi-2", "olmo", "mpt"],
            stages: &[GPT2],
            prefers_whole_words: false,
            adds_bos: false,
        },
        Self {
            names: &["smollm", "starcoder", "refact"],
            stages: &[DIGIT, GPT2],
            prefers_whole_words: false,
            adds_bos: false,
        },
        Self {
            names: &["llama-bpe", "llama3", "llama-v3"],
            stages: &[LLAMA3],
            prefers_whole_words: true,
            adds_bos: true,
        },
        Self { names: &["qwen2"], stages: &[QWEN2], prefers_whole_words: false, adds_bos: false },
    ];

    /// A wrong guess would change the tokens without a sign, so an unknown name is an error.
    pub fn named(name: &str) -> Result<&'static Self> {
        let known = Self::ALL.iter().find(|known| known.names.contains(&name));
        known.ok_or_else(|| error!(UnsupportedModel, "the \"{name}\" pre-tokenizer is not supported"))
    }

    /// The regular expressions of its stages, as `tokenizer.json` files give them.
    pub fn patterns(&self) -> impl Iterator<Item = &'static str> {
        self.stages.iter().map(|stage| stage.0)
    }

    pub fn split<'a>(&self, text: &'a str, emit: &mut dyn FnMut(&'a str)) {
        split(self.stages, text, emit);
    }
}

fn split<'a>(stages: &[(&str, Scanner)], text: &'a str, emit: &mut dyn FnMut(&'a str)) {
    let [(_, scan), later @ ..] = stages else { return emit(text) };
    let (mut unmatched, mut at) = (0, 0);
    while let Some(letter) = text[at..].chars().next() {
        let length = scan(&text[at..]);
        if length == 0 {
            at += letter.len_utf8();
            continue;
        }
        if unmatched < at {
            split(later, &text[unmatched..at], emit);
        }
        split(later, &text[at..at + length], emit);
        at += length;
        unmatched = at;
    }
    if unmatched < at {
        split(later, &text[unmatched..], emit);
    }
}

fn is_letter(letter: char) -> bool {
    letter.is_ascii_alphabetic()
        || !letter.is_ascii() && letter.general_category_group() == GeneralCategoryGroup::Letter
}

fn is_number(letter: char) -> bool {
    letter.is_ascii_digit()
        || !letter.is_ascii() && letter.general_category_group() == GeneralCategoryGroup::Number
}

fn is_symbol(letter: char) -> bool {
    !(letter.is_whitespace() || is_letter(letter) || is_number(letter))
}

fn is_line_break(letter: char) -> bool {
    matches!(letter, '\r' | '\n')
}

/// `class{0,most}`
fn run(text: &str, most: usize, class: fn(char) -> bool) -> usize {
    text.chars().take(most).take_while(|&letter| class(letter)).map(char::len_utf8).sum()
}

/// `lead?class+`, where the two share no character.
fn led_run(text: &str, lead: fn(char) -> bool, class: fn(char) -> bool) -> Option<usize> {
    let lead = run(text, 1, lead);
    let rest = run(&text[lead..], usize::MAX, class);
    (rest > 0).then_some(lead + rest)
}

fn contraction(text: &str, fold: fn(char) -> char) -> Option<usize> {
    let mut letters = text.strip_prefix('\'')?.chars();
    let first = letters.next()?;
    match (fold(first), letters.next().map(fold)) {
        ('s' | 't' | 'm' | 'd', _) => Some(1 + first.len_utf8()),
        ('r' | 'v', Some('e')) | ('l', Some('l')) => Some(3),
        _ => None,
    }
}

/// `\s+(?!\S)|\s+`: the last space of several is left for the next word.
fn spaces(text: &str) -> usize {
    let length = run(text, usize::MAX, char::is_whitespace);
    match text[..length].char_indices().next_back() {
        Some((last, _)) if last > 0 && length < text.len() => last,
        _ => length,
    }
}

fn gpt2(text: &str) -> usize {
    let word = || {
        [is_letter, is_number, is_symbol]
            .into_iter()
            .find_map(|class| led_run(text, |lead| lead == ' ', class))
    };
    contraction(text, |letter| letter).or_else(word).unwrap_or_else(|| spaces(text))
}

/// The pattern that GPT-4 introduced, with numbers of up to `digits` digits.
fn gpt4(text: &str, digits: usize) -> usize {
    // Unicode folds the long s to s.
    contraction(text, |letter| if letter == '\u{17f}' { 's' } else { letter.to_ascii_lowercase() })
        .or_else(|| {
            led_run(text, |lead| !(is_line_break(lead) || is_letter(lead) || is_number(lead)), is_letter)
        })
        .or_else(|| Some(run(text, digits, is_number)).filter(|&length| length > 0))
        .or_else(|| {
            led_run(text, |lead| lead == ' ', is_symbol)
                .map(|end| end + run(&text[end..], usize::MAX, is_line_break))
        })
        .or_else(|| {
            text[..run(text, usize::MAX, char::is_whitespace)].rfind(is_line_break).map(|last| last + 1)
        })
        .unwrap_or_else(|| spaces(text))
}
