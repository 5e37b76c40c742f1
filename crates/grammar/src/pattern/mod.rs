//! A JSON Schema `pattern`: an ECMAScript regular expression, parsed once for both the validator and the grammar.
//!
//! Rust's regex crates give `\d`, `\w`, `\s` and `.` other meanings, and lack the look-ahead that zod and pydantic
//! write.

mod matcher;
mod parser;

use regex_syntax::hir::ClassUnicode;

#[derive(Debug)]
pub enum Regex {
    Class(ClassUnicode),
    Concat(Vec<Regex>),
    Alternation(Vec<Regex>),
    Repeat { inner: Box<Regex>, min: u32, max: Option<u32> },
    Start,
    End,
    WordBoundary { is_negated: bool },
    LookAround { inner: Box<Regex>, is_behind: bool, is_negated: bool },
}

impl Regex {
    /// Whether `test` holds for this expression or for any inside it.
    pub fn contains(&self, test: fn(&Self) -> bool) -> bool {
        test(self)
            || match self {
                Self::Concat(parts) | Self::Alternation(parts) => {
                    parts.iter().any(|part| part.contains(test))
                }
                Self::Repeat { inner, .. } | Self::LookAround { inner, .. } => inner.contains(test),
                _ => false,
            }
    }

    /// Whether it can match without consuming anything.
    pub fn is_nullable(&self) -> bool {
        match self {
            Self::Class(_) => false,
            Self::Concat(parts) => parts.iter().all(Self::is_nullable),
            Self::Alternation(parts) => parts.iter().any(Self::is_nullable),
            Self::Repeat { inner, min, .. } => *min == 0 || inner.is_nullable(),
            _ => true,
        }
    }
}

#[derive(Debug)]
pub struct Pattern {
    pub source: String,
    pub regex: Regex,
}

impl Pattern {
    /// Each range of characters in the pattern takes a unit of `fuel`. The error says what is wrong with `source`.
    pub fn new(source: &str, fuel: &mut usize) -> Result<Self, &'static str> {
        Ok(Self { source: source.into(), regex: parser::parse(source, fuel)? })
    }

    /// Whether the pattern matches anywhere in `text`. `None` if that takes more steps than `fuel` has left.
    pub fn is_match(&self, text: &str, fuel: &mut usize) -> Option<bool> {
        matcher::is_match(&self.regex, text, fuel)
    }
}
