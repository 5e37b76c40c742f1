//! The pre-tokenizers' regular expressions, each with a hand-written scanner that matches the same text, so
//! that no regex engine is needed.

use super::unicode::{Classes, LETTER, LOWER, MARK, NUMBER, PUNCTUATION, UNCASED, UPPER, is};

pub struct Stage {
    pub pattern: &'static str,
    /// Returns the length of the match at the start of a text, or 0. To keep splitting linear in time, it may
    /// look far past the match only at text that the next few matches consume.
    pub scan: fn(&str) -> usize,
}

pub const DIGIT: Stage = Stage { pattern: r"\p{N}", scan: |text| digits(text, 1) };
pub const DIGITS: Stage = Stage { pattern: r"\p{N}+", scan: |text| span(text, NUMBER) };
pub const UP_TO_THREE_DIGITS: Stage = Stage { pattern: r"\p{N}{1,3}", scan: |text| digits(text, 3) };
pub const THREE_DIGITS: Stage = Stage {
    pattern: "[0-9][0-9][0-9]",
    scan: |text| if run(text, 3, &|character| character.is_ascii_digit()) == 3 { 3 } else { 0 },
};
pub const LINE_BREAK: Stage = Stage { pattern: r"[\r\n]", scan: |text| run(text, 1, &is_line_break) };
pub const TRAILING_SPACES: Stage = Stage {
    pattern: r"\s+$",
    // Matching the text before the trailing spaces gives the same split, and avoids a search from every
    // space.
    scan: |text| Some(text.trim_end().len()).filter(|&length| length > 0).unwrap_or(text.len()),
};

pub const GPT2: Stage = Stage {
    pattern: r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+",
    scan: gpt2,
};
pub const LLAMA3: Stage = Stage {
    pattern: r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    scan: |text| gpt4(text, LETTER, 3),
};
pub const QWEN2: Stage = Stage {
    pattern: r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    scan: |text| gpt4(text, LETTER, 1),
};
pub const MINICPM5: Stage = Stage {
    pattern: r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}+| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    scan: |text| gpt4(text, LETTER, usize::MAX),
};
pub const QWEN35: Stage = Stage {
    pattern: r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    scan: |text| gpt4(text, LETTER | MARK, 1),
};
pub const TEKKEN: Stage = Stage {
    pattern: concat!(
        r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|",
        r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|",
        r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    ),
    scan: |text| cased_word(text).unwrap_or_else(|| non_word(text, LETTER, 1, b"\r\n/")),
};
pub const GPT4O: Stage = Stage {
    pattern: concat!(
        r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?|",
        r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?|",
        r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    ),
    scan: |text| match cased_word(text) {
        Some(end) => end + contraction(&text[end..], true).unwrap_or(0),
        None => non_word(text, LETTER, 3, b"\r\n/"),
    },
};

pub const FALCON_PUNCTUATION: Stage =
    Stage { pattern: r"[\p{P}$+<=>^~|`]+", scan: |text| run(text, usize::MAX, &is_punctuation) };
pub const DEFAULT_PUNCTUATION: Stage = Stage {
    pattern: r"[\p{P}$+<=>^~|]+",
    scan: |text| run(text, usize::MAX, &|character| character != '`' && is_punctuation(character)),
};

/// A stage for `\s?[…]+`, which reads the ranges from its own pattern.
macro_rules! spaced_ranges {
    ($ranges:literal) => {{
        const PATTERN: &str = concat!(r"\s?[", $ranges, "]+");
        Stage { pattern: PATTERN, scan: |text| spaced_ranges(text, &PATTERN[4..PATTERN.len() - 2]) }
    }};
}

pub const DEEPSEEK_LETTERS: Stage = spaced_ranges!(
    "A-Za-z\u{b5}\u{c0}-\u{d6}\u{d8}-\u{f6}\u{f8}-\u{1ba}\u{1bc}-\u{1bf}\u{1c4}-\u{293}\
     \u{295}-\u{2af}\u{370}-\u{373}\u{376}\u{377}\u{37b}-\u{37d}\u{37f}\u{386}\u{388}-\u{38a}\u{38c}\
     \u{38e}-\u{3a1}\u{3a3}-\u{3f5}\u{3f7}-\u{481}\u{48a}-\u{52f}\u{531}-\u{556}\u{10a0}-\u{10c5}\
     \u{13a0}-\u{13f5}\u{13f8}-\u{13fd}\u{1c90}-\u{1cba}\u{1cbd}-\u{1cbf}\u{1d00}-\u{1d2b}\
     \u{1d6b}-\u{1d77}\u{1d79}-\u{1d9a}\u{1e00}-\u{1f15}\u{1f18}-\u{1f1d}\u{1f20}-\u{1f45}\
     \u{1f48}-\u{1f4d}\u{1f50}-\u{1f57}\u{1f59}\u{1f5b}\u{1f5d}\u{1f5f}-\u{1f7d}\u{1f80}-\u{1fb4}\
     \u{1fb6}-\u{1fbc}\u{1fbe}\u{1fc2}-\u{1fc4}\u{1fc6}-\u{1fcc}\u{1fd0}-\u{1fd3}\u{1fd6}-\u{1fdb}\
     \u{1fe0}-\u{1fec}\u{1ff2}-\u{1ff4}\u{1ff6}-\u{1ffc}\u{2102}\u{2107}\u{210a}-\u{2113}\u{2115}\
     \u{2119}-\u{211d}\u{2124}\u{2126}\u{2128}\u{212a}-\u{212d}\u{212f}-\u{2134}\u{2139}\
     \u{213c}-\u{213f}\u{2145}-\u{2149}\u{214e}\u{2183}\u{2184}\u{2c00}-\u{2c7b}\u{2c7e}-\u{2ce4}\
     \u{2ceb}-\u{2cee}\u{2cf2}\u{2cf3}\u{a640}-\u{a66d}\u{a680}-\u{a69b}\u{a722}-\u{a76f}\
     \u{a771}-\u{a787}\u{a78b}-\u{a78e}\u{ab70}-\u{abbf}\u{fb00}-\u{fb06}\u{fb13}-\u{fb17}\
     \u{ff21}-\u{ff3a}\u{ff41}-\u{ff5a}\u{10400}-\u{1044f}\u{104b0}-\u{104d3}\u{104d8}-\u{104fb}\
     \u{10c80}-\u{10cb2}\u{10cc0}-\u{10cf2}\u{118a0}-\u{118df}\u{1e900}-\u{1e943}"
);
pub const DEEPSEEK_PUNCTUATION: Stage =
    spaced_ranges!("!-/:-~\u{2018}-\u{201f}\u{3000}-\u{3002}\u{ff01}-\u{ff0f}\u{ff1a}-\u{ff5e}");
pub const DEEPSEEK_IDEOGRAPHS: Stage = Stage {
    pattern: "[\u{800}-\u{9fa5}\u{ac00}-\u{d7ff}]+",
    scan: |text| {
        run(
            text,
            usize::MAX,
            &|character| matches!(character, '\u{800}'..='\u{9fa5}' | '\u{ac00}'..='\u{d7ff}'),
        )
    },
};

type Class<'a> = &'a dyn Fn(char) -> bool;

fn is_punctuation(character: char) -> bool {
    character.is_ascii_punctuation() || is(character, PUNCTUATION)
}

fn is_line_break(character: char) -> bool {
    matches!(character, '\r' | '\n')
}

/// `[^\r\n\p{L}\p{N}]`
fn may_lead_word(character: char) -> bool {
    !(is_line_break(character) || is(character, LETTER | NUMBER))
}

/// `class{0,limit}`. It is not inlined, to keep the wasm module small.
#[inline(never)]
fn run(text: &str, limit: usize, class: Class) -> usize {
    text.chars().take(limit).take_while(|&character| class(character)).map(char::len_utf8).sum()
}

fn span(text: &str, classes: Classes) -> usize {
    run(text, usize::MAX, &|character| is(character, classes))
}

fn digits(text: &str, limit: usize) -> usize {
    run(text, limit, &|character| is(character, NUMBER))
}

/// `lead?body`, where the body is not empty.
#[inline(never)]
fn with_optional_lead(text: &str, lead: Class, body: &dyn Fn(&str) -> usize) -> Option<usize> {
    let from = |start: usize| Some(start + body(&text[start..])).filter(|&end| end > start);
    match run(text, 1, lead) {
        0 => from(0),
        lead => from(lead).or_else(|| from(0)),
    }
}

/// ` ?[^\s…\p{N}]+`
fn symbols(text: &str, letters: Classes) -> Option<usize> {
    let is_symbol = |character: char| !(character.is_whitespace() || is(character, letters | NUMBER));
    with_optional_lead(text, &|lead| lead == ' ', &|rest| run(rest, usize::MAX, &is_symbol))
}

#[inline(never)]
fn contraction(text: &str, ignores_case: bool) -> Option<usize> {
    let fold = |character: char| match character {
        _ if !ignores_case => character,
        // Unicode folds the long s to s.
        '\u{17f}' => 's',
        _ => character.to_ascii_lowercase(),
    };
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
    let length = run(text, usize::MAX, &char::is_whitespace);
    match text[..length].char_indices().next_back() {
        Some((last, _)) if last > 0 && length < text.len() => last,
        _ => length,
    }
}

fn gpt2(text: &str) -> usize {
    let word = |classes| with_optional_lead(text, &|lead| lead == ' ', &|rest| span(rest, classes));
    contraction(text, false)
        .or_else(|| word(LETTER))
        .or_else(|| word(NUMBER))
        .or_else(|| symbols(text, LETTER))
        .unwrap_or_else(|| spaces(text))
}

/// The pattern that GPT-4 introduced.
#[inline(never)]
fn gpt4(text: &str, letters: Classes, max_digits: usize) -> usize {
    contraction(text, true)
        .or_else(|| with_optional_lead(text, &may_lead_word, &|rest| span(rest, letters)))
        .unwrap_or_else(|| non_word(text, letters, max_digits, b"\r\n"))
}

/// What follows the words in the patterns since GPT-4: a number, symbols and their `tails`, or spaces.
#[inline(never)]
fn non_word(text: &str, letters: Classes, max_digits: usize, tails: &[u8]) -> usize {
    let tail = |end: usize| end + text[end..].bytes().take_while(|byte| tails.contains(byte)).count();
    let lines = || {
        text[..run(text, usize::MAX, &char::is_whitespace)]
            .bytes()
            .rposition(|byte| is_line_break(byte.into()))
    };
    Some(digits(text, max_digits))
        .filter(|&length| length > 0)
        .or_else(|| symbols(text, letters).map(tail))
        .or_else(|| lines().map(|last| last + 1))
        .unwrap_or_else(|| spaces(text))
}

/// Upper-case and then lower-case letters. Combining marks and uncased letters count as either.
#[inline(never)]
fn cased_word(text: &str) -> Option<usize> {
    const EITHER: Classes = UNCASED | MARK;
    let ends_lower_case = |rest: &str| {
        let upper_case = span(rest, UPPER | EITHER);
        match span(&rest[upper_case..], LOWER | EITHER) {
            0 => rest[..upper_case].trim_end_matches(|character| is(character, UPPER)).len(),
            lower_case => upper_case + lower_case,
        }
    };
    with_optional_lead(text, &may_lead_word, &ends_lower_case)
        .or_else(|| with_optional_lead(text, &may_lead_word, &|rest| span(rest, UPPER)))
}

/// `\s?[ranges]+`, where the ranges ascend.
fn spaced_ranges(text: &str, ranges: &str) -> usize {
    let is_listed = |character: char| {
        let mut is_inside = false;
        for bound in ranges.chars() {
            if bound != '-' && bound >= character {
                return is_inside || bound == character;
            }
            is_inside = bound == '-';
        }
        false
    };
    with_optional_lead(text, &char::is_whitespace, &|rest| run(rest, usize::MAX, &is_listed)).unwrap_or(0)
}
