//! Parses ECMAScript's regular expressions, as with the flag `u`, but as leniently as without it.
//!
//! pydantic passes on patterns that were written for Python or Rust, so their inline flags, `(?P<name>…)`, `\A`,
//! `\z` and `[[:alpha:]]` are understood too.

use regex_syntax::hir::{Class, ClassUnicode, ClassUnicodeRange, HirKind};

use super::Regex;

type Result<T> = std::result::Result<T, &'static str>;

/// The grammar nests up to four levels for each group, and its parser allows 250.
const MAX_DEPTH: usize = 50;

/// Case folding visits each character of a class.
const CHARACTERS_FOLDED_PER_UNIT: usize = 1024;

const DIGITS: &[(char, char)] = &[('0', '9')];
const WORD: &[(char, char)] = &[('0', '9'), ('A', 'Z'), ('_', '_'), ('a', 'z')];
const LINE_ENDS: &[(char, char)] = &[('\n', '\n'), ('\r', '\r'), ('\u{2028}', '\u{2029}')];
const SPACE: &[(char, char)] = &[
    ('\t', '\r'),
    (' ', ' '),
    ('\u{a0}', '\u{a0}'),
    ('\u{1680}', '\u{1680}'),
    ('\u{2000}', '\u{200a}'),
    ('\u{2028}', '\u{2029}'),
    ('\u{202f}', '\u{202f}'),
    ('\u{205f}', '\u{205f}'),
    ('\u{3000}', '\u{3000}'),
    ('\u{feff}', '\u{feff}'),
];

fn class_of(ranges: &[(char, char)]) -> ClassUnicode {
    ClassUnicode::new(ranges.iter().map(|&(first, last)| ClassUnicodeRange::new(first, last)))
}

fn negated_if(is_negated: bool, mut class: ClassUnicode) -> ClassUnicode {
    if is_negated {
        class.negate();
    }
    class
}

/// The characters with these code points. Surrogates are left out, since no text has one alone.
fn code_points(first: u32, last: u32) -> ClassUnicode {
    let halves = [(first, last.min(0xd7ff)), (first.max(0xe000), last.min(0x10_ffff))];
    ClassUnicode::new(halves.into_iter().filter(|(first, last)| first <= last).filter_map(|(first, last)| {
        Some(ClassUnicodeRange::new(char::from_u32(first)?, char::from_u32(last)?))
    }))
}

/// A Unicode property or a POSIX class, from `regex_syntax`'s tables.
fn named_class(source: &str) -> Result<ClassUnicode> {
    match regex_syntax::parse(source).map(|hir| hir.into_kind()) {
        Ok(HirKind::Class(Class::Unicode(class))) => Ok(class),
        Ok(HirKind::Literal(literal)) => {
            Ok(class_of(&String::from_utf8_lossy(&literal.0).chars().map(|ch| (ch, ch)).collect::<Vec<_>>()))
        }
        _ => Err("an unknown class of characters"),
    }
}

/// What an escape, or a member of a class, stands for.
enum Member {
    CodePoint(u32),
    Class(ClassUnicode),
}

impl Member {
    fn into_class(self) -> ClassUnicode {
        match self {
            Self::CodePoint(only) => code_points(only, only),
            Self::Class(class) => class,
        }
    }
}

#[derive(Clone, Copy, Default)]
struct Flags {
    ignores_case: bool,
    dot_matches_all: bool,
}

struct Parser<'a> {
    rest: &'a str,
    flags: Flags,
    depth: usize,
    fuel: &'a mut usize,
}

pub fn parse(source: &str, fuel: &mut usize) -> Result<Regex> {
    let mut parser = Parser { rest: source, flags: Flags::default(), depth: 0, fuel };
    let regex = parser.alternation()?;
    if parser.rest.is_empty() { Ok(regex) } else { Err("an unopened group") }
}

impl<'a> Parser<'a> {
    fn eat(&mut self, text: &str) -> bool {
        self.rest.strip_prefix(text).map(|rest| self.rest = rest).is_some()
    }

    fn next_char(&mut self) -> Result<char> {
        let ch = self.rest.chars().next().ok_or("an unclosed group, class or escape")?;
        self.rest = &self.rest[ch.len_utf8()..];
        Ok(ch)
    }

    fn until(&mut self, end: &str) -> Result<&'a str> {
        let (text, rest) = self.rest.split_once(end).ok_or("an unclosed name")?;
        self.rest = rest;
        Ok(text)
    }

    fn alternation(&mut self) -> Result<Regex> {
        let mut parts = vec![self.concat()?];
        while self.eat("|") {
            parts.push(self.concat()?);
        }
        Ok(if parts.len() == 1 { parts.remove(0) } else { Regex::Alternation(parts) })
    }

    fn concat(&mut self) -> Result<Regex> {
        let mut parts = Vec::new();
        while !self.rest.is_empty() && !self.rest.starts_with(['|', ')']) {
            let atom = self.atom()?;
            parts.push(match self.quantifier() {
                Some((min, Some(max))) if min > max => return Err("a count that is out of order"),
                Some((min, max)) => {
                    // Laziness does not change whether there is a match.
                    self.eat("?");
                    Regex::Repeat { inner: Box::new(atom), min, max }
                }
                None => atom,
            });
        }
        Ok(Regex::Concat(parts))
    }

    fn quantifier(&mut self) -> Option<(u32, Option<u32>)> {
        for (symbol, counts) in [("*", (0, None)), ("+", (1, None)), ("?", (0, Some(1)))] {
            if self.eat(symbol) {
                return Some(counts);
            }
        }
        let inside = self.rest.strip_prefix('{')?;
        let (counts, rest) = inside.split_at(inside.find(|ch: char| !ch.is_ascii_digit() && ch != ',')?);
        let (min, max) = counts.split_once(',').unwrap_or((counts, counts));
        let counts = (min.parse().ok()?, if max.is_empty() { None } else { Some(max.parse().ok()?) });
        self.rest = rest.strip_prefix('}')?;
        Some(counts)
    }

    /// A member's characters, in either case if the flags say so.
    fn characters(&mut self, member: Member) -> Result<ClassUnicode> {
        let mut class = member.into_class();
        let mut cost = class.ranges().len();
        if self.flags.ignores_case {
            cost += class.iter().map(ClassUnicodeRange::len).sum::<usize>() / CHARACTERS_FOLDED_PER_UNIT;
            class.case_fold_simple();
        }
        *self.fuel = self.fuel.checked_sub(cost).ok_or("too many characters and classes")?;
        Ok(class)
    }

    fn atom(&mut self) -> Result<Regex> {
        let member = match self.next_char()? {
            '^' => return Ok(Regex::Start),
            '$' => return Ok(Regex::End),
            '(' => return self.group(),
            '[' => return self.class().map(Regex::Class),
            '*' | '+' | '?' => return Err("a quantifier with nothing to repeat"),
            '.' => {
                let excluded = if self.flags.dot_matches_all { &[] } else { LINE_ENDS };
                return Ok(Regex::Class(negated_if(true, class_of(excluded))));
            }
            '\\' if self.eat("A") => return Ok(Regex::Start),
            '\\' if self.eat("z") || self.eat("Z") => return Ok(Regex::End),
            '\\' if self.eat("b") => return Ok(Regex::WordBoundary { is_negated: false }),
            '\\' if self.eat("B") => return Ok(Regex::WordBoundary { is_negated: true }),
            '\\' => self.escape()?,
            ch => Member::CodePoint(ch.into()),
        };
        self.characters(member).map(Regex::Class)
    }

    fn group(&mut self) -> Result<Regex> {
        let outer_flags = self.flags;
        let look_around = ["?=", "?!", "?<=", "?<!"].into_iter().find(|opener| self.eat(opener));
        if look_around.is_none() {
            if self.eat("?<") || self.eat("?P<") {
                self.until(">")?;
            } else if self.eat("?") && self.inline_flags()? == ')' {
                return Ok(Regex::Concat(Vec::new()));
            }
        }
        self.depth += 1;
        if self.depth > MAX_DEPTH {
            return Err("groups that nest too deeply");
        }
        let inner = self.alternation()?;
        self.next_char()?;
        self.depth -= 1;
        self.flags = outer_flags;
        Ok(match look_around {
            Some(opener) => Regex::LookAround {
                inner: Box::new(inner),
                is_behind: opener.contains('<'),
                is_negated: opener.contains('!'),
            },
            None => inner,
        })
    }

    /// Returns the character that ends them: `:` if they are for one group, and `)` if for all that follows.
    fn inline_flags(&mut self) -> Result<char> {
        let mut is_on = true;
        loop {
            match self.next_char()? {
                end @ (':' | ')') => return Ok(end),
                '-' => is_on = false,
                'i' => self.flags.ignores_case = is_on,
                's' => self.flags.dot_matches_all = is_on,
                'u' => {}
                _ => return Err("a flag other than i and s"),
            }
        }
    }

    fn class(&mut self) -> Result<ClassUnicode> {
        let is_negated = self.eat("^");
        let mut ranges = Vec::new();
        while !self.eat("]") {
            let first = self.class_member()?;
            let is_range = !self.rest.starts_with("-]") && self.eat("-");
            let members = match (first, is_range.then(|| self.class_member()).transpose()?) {
                (only, None) => vec![only],
                (Member::CodePoint(first), Some(Member::CodePoint(last))) => match first <= last {
                    true => vec![Member::Class(code_points(first, last))],
                    false => return Err("a range that is out of order"),
                },
                // As in `[\w-.]`, where the hyphen is itself.
                (first, Some(last)) => vec![first, Member::CodePoint('-'.into()), last],
            };
            for member in members {
                ranges.extend_from_slice(self.characters(member)?.ranges());
            }
        }
        Ok(negated_if(is_negated, ClassUnicode::new(ranges)))
    }

    fn class_member(&mut self) -> Result<Member> {
        if let Some(inside) = self.rest.strip_prefix("[:")
            && let Some(rest) =
                inside.trim_start_matches(|ch: char| ch.is_ascii_lowercase()).strip_prefix(":]")
        {
            let posix = &std::mem::replace(&mut self.rest, rest)[..2 + inside.len() - rest.len()];
            return named_class(&format!("[{posix}]")).map(Member::Class);
        }
        match self.next_char()? {
            '\\' => self.escape(),
            ch => Ok(Member::CodePoint(ch.into())),
        }
    }

    fn hex(&mut self, digits: usize) -> Result<u32> {
        let text = if self.eat("{") {
            self.until("}")?
        } else {
            let (text, rest) = self.rest.split_at_checked(digits).ok_or("an unfinished escape")?;
            self.rest = rest;
            text
        };
        u32::from_str_radix(text, 16).map_err(|_| "an escape that is not hexadecimal")
    }

    /// What follows a backslash.
    fn escape(&mut self) -> Result<Member> {
        let letter = self.next_char()?;
        let class = |class| Ok(Member::Class(negated_if(letter.is_ascii_uppercase(), class)));
        Ok(Member::CodePoint(match letter {
            'd' | 'D' => return class(class_of(DIGITS)),
            'w' | 'W' => return class(class_of(WORD)),
            's' | 'S' => return class(class_of(SPACE)),
            'p' | 'P' => {
                let name =
                    if self.eat("{") { self.until("}")?.into() } else { self.next_char()?.to_string() };
                return class(named_class(&format!("\\p{{{name}}}"))?);
            }
            '1'..='9' | 'k' => return Err("a back-reference"),
            '0' => 0,
            'b' => 0x08,
            't' => 0x09,
            'n' => 0x0a,
            'v' => 0x0b,
            'f' => 0x0c,
            'r' => 0x0d,
            'c' => u32::from(self.next_char()?) % 32,
            'x' => self.hex(2)?,
            'u' => match self.hex(4)? {
                high @ 0xd800..0xdc00 if self.rest.get(..4).is_some_and(is_low_surrogate) => {
                    self.eat("\\u");
                    0x1_0000 + ((high & 0x3ff) << 10) + (self.hex(4)? & 0x3ff)
                }
                unit => unit,
            },
            other => other.into(),
        }))
    }
}

/// Whether an escape that starts with these four characters is the second half of a surrogate pair.
fn is_low_surrogate(start: &str) -> bool {
    matches!(start.as_bytes(), [b'\\', b'u', b'd' | b'D', b'c'..=b'f' | b'C'..=b'F'])
}
