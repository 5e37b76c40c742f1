//! The lexer, with Jinja's whitespace control and with `trim_blocks` and `lstrip_blocks` on.

use crate::{Result, Value, fail, failure, float::parse_float, text::is_space};

/// Bounds the cost of comparing names.
const MAX_NAME_BYTES: usize = 128;
/// Longer symbols come first, so that the first match is the longest.
const SYMBOLS: &str = "** // == != <= >= + - * / % ~ < > = . , : | ( ) [ ] { }";

#[derive(Clone)]
pub enum Token<'a> {
    /// Text outside the tags.
    Data(&'a str),
    Name(&'a str),
    /// An operator, a bracket, or one of `{{`, `}}`, `{%` and `%}`.
    Symbol(&'static str),
    Constant(Value),
}

struct Lexer<'a> {
    source: &'a str,
    rest: &'a str,
    line: u32,
    tokens: Vec<(Token<'a>, u32)>,
}

/// Returns each token with its line number. The caller has normalised line ends to `\n`.
pub fn tokenize(source: &str) -> Result<Vec<(Token<'_>, u32)>> {
    let source = source.strip_suffix('\n').unwrap_or(source);
    let mut lexer = Lexer { source, rest: source, line: 1, tokens: Vec::new() };
    lexer.tokenize_all().map_err(|cause| cause.at_line(lexer.line))?;
    Ok(lexer.tokens)
}

/// If `text` starts with the tag `{% name %}`, the rest from that tag's closing delimiter on.
fn after_tag_name<'a>(text: &'a str, name: &str) -> Option<&'a str> {
    let inside = text.strip_prefix("{%")?;
    let inside = inside.strip_prefix(['-', '+']).unwrap_or(inside).trim_start_matches(is_space);
    let after = inside.strip_prefix(name)?.trim_start_matches(is_space);
    after.strip_prefix(['-', '+']).unwrap_or(after).starts_with("%}").then_some(after)
}

/// If `text` starts with the closing delimiter `end`, the rest after it and after any white space that it
/// strips.
fn after_end<'a>(text: &'a str, end: &str) -> Option<&'a str> {
    match text.as_bytes().first()? {
        b'-' => Some(text[1..].strip_prefix(end)?.trim_start_matches(is_space)),
        _ if end == "}}" => text.strip_prefix(end),
        b'+' => text[1..].strip_prefix(end),
        _ => text.strip_prefix(end).map(|after| after.strip_prefix('\n').unwrap_or(after)),
    }
}

impl<'a> Lexer<'a> {
    fn move_to(&mut self, rest: &'a str) {
        self.line +=
            self.rest[..self.rest.len() - rest.len()].bytes().filter(|&byte| byte == b'\n').count() as u32;
        self.rest = rest;
    }

    fn push(&mut self, token: Token<'a>, rest: &'a str) {
        self.tokens.push((token, self.line));
        self.move_to(rest);
    }

    fn tokenize_all(&mut self) -> Result<()> {
        while let Some(at) =
            self.rest.as_bytes().windows(2).position(|pair| matches!(pair, b"{{" | b"{%" | b"{#"))
        {
            self.data(at);
            let (opening, inside) = self.rest.split_at(2);
            let inside = inside.strip_prefix(['-', '+']).unwrap_or(inside);
            if let Some(end) = after_tag_name(self.rest, "raw") {
                self.raw(end)?;
            } else if opening == "{#" {
                let end = inside.find("#}").ok_or_else(|| failure(&["a comment is not closed"]))?;
                let end = end - usize::from(inside[..end].ends_with(['-', '+']));
                self.move_to(after_end(&inside[end..], "#}").unwrap_or_default());
            } else {
                let [start, end] = if opening == "{{" { ["{{", "}}"] } else { ["{%", "%}"] };
                self.push(Token::Symbol(start), inside);
                self.tag(end)?;
            }
        }
        self.push(Token::Data(self.rest), "");
        Ok(())
    }

    /// Emits the text before the tag at offset `at`, without the white space that the tag strips.
    fn data(&mut self, at: usize) {
        let (data, tag) = self.rest.split_at(at);
        let line_start = data.rfind('\n').map_or(0, |newline| newline + 1);
        let before = &self.source[..self.source.len() - self.rest.len() + line_start];
        let is_indentation =
            (before.is_empty() || before.ends_with('\n')) && data[line_start..].chars().all(is_space);
        let kept = match tag.as_bytes() {
            [_, _, b'-', ..] => data.trim_end_matches(is_space),
            [_, b'{', ..] | [_, _, b'+', ..] => data,
            _ if is_indentation => &data[..line_start],
            _ => data,
        };
        self.push(Token::Data(kept), tag);
    }

    /// Lexes a raw block. `end` starts at the closing delimiter of `{% raw %}`, which keeps the newline after
    /// it.
    fn raw(&mut self, end: &'a str) -> Result<()> {
        self.move_to(end.strip_prefix("%}").or(after_end(end, "%}")).unwrap_or_default());
        let rest = self.rest;
        let closing =
            rest.match_indices("{%").find_map(|(at, _)| Some((at, after_tag_name(&rest[at..], "endraw")?)));
        let (at, end) = closing.ok_or_else(|| failure(&["raw is not closed"]))?;
        self.data(at);
        self.move_to(after_end(end, "%}").unwrap_or_default());
        Ok(())
    }

    fn tag(&mut self, end: &'static str) -> Result<()> {
        let mut open_brackets = 0;
        loop {
            self.move_to(self.rest.trim_start_matches(is_space));
            let rest = self.rest;
            if let Some(after) = after_end(rest, end).filter(|_| open_brackets == 0) {
                self.push(Token::Symbol(end), after);
                return Ok(());
            }
            let (token, length) = match rest.chars().next() {
                None => return fail(&["a tag is not closed"]),
                Some(quote @ ('"' | '\'')) => string(rest, quote)?,
                Some('0'..='9') => number(rest, matches!(self.tokens.last(), Some((Token::Symbol("."), _))))?,
                Some(first) if first.is_alphabetic() || first == '_' => {
                    match rest.find(|ch: char| !ch.is_alphanumeric() && ch != '_').unwrap_or(rest.len()) {
                        length @ ..=MAX_NAME_BYTES => (Token::Name(&rest[..length]), length),
                        _ => return fail(&["a name is too long"]),
                    }
                }
                Some(first) => {
                    let Some(symbol) = SYMBOLS.split(' ').find(|symbol| rest.starts_with(symbol)) else {
                        return fail(&["unexpected ", &rest[..first.len_utf8()]]);
                    };
                    open_brackets += i32::from("([{".contains(first)) - i32::from(")]}".contains(first));
                    (Token::Symbol(symbol), symbol.len())
                }
            };
            self.push(token, &rest[length..]);
        }
    }
}

/// After a dot, a number is an index, as in `pair.0.1`.
fn number(text: &str, is_index: bool) -> Result<(Token<'static>, usize)> {
    let digits_after = |start: usize, prefixes: &[&str]| {
        let prefix = prefixes.iter().find(|prefix| text[start..].starts_with(**prefix))?;
        let digits = Some(&text[start + prefix.len()..])
            .filter(|rest| rest.starts_with(|first: char| first.is_ascii_digit()))?;
        Some(text.len() - digits.trim_start_matches(|ch: char| ch.is_ascii_digit() || ch == '_').len())
    };
    let integer_end = digits_after(0, &[""]).unwrap_or(1);
    let fraction_end = digits_after(integer_end, &["."]).unwrap_or(integer_end);
    let end = if is_index {
        integer_end
    } else {
        digits_after(fraction_end, &["e-", "e+", "e", "E-", "E+", "E"]).unwrap_or(fraction_end)
    };
    let digits = text[..end].replace('_', "");
    let value = if end == integer_end {
        digits.parse().ok().map(Value::Int)
    } else {
        parse_float(&digits).map(Value::Float)
    };
    Ok((Token::Constant(value.ok_or_else(|| failure(&["a whole number does not fit in 64 bits"]))?), end))
}

/// Lexes a string literal, with Python's escapes. Returns it with its length in the source.
fn string(text: &str, quote: char) -> Result<(Token<'static>, usize)> {
    let mut chars = text[1..].chars();
    let mut string = String::new();
    while let Some(ch) = chars.next() {
        if ch == quote {
            return Ok((Token::Constant(Value::text(&string, false)), text.len() - chars.as_str().len()));
        }
        let rest = chars.as_str();
        let Some(escape) = rest.bytes().next().filter(|_| ch == '\\') else {
            string.push(ch);
            continue;
        };
        let octal = rest.bytes().take(3).take_while(|digit| matches!(digit, b'0'..=b'7')).count();
        let (digits, radix) = match escape {
            b'x' => (1..3, 16),
            b'u' => (1..5, 16),
            b'U' => (1..9, 16),
            _ if octal > 0 => (0..octal, 8),
            _ => {
                match b"ntr\\'\"abfv\n".iter().position(|&known| known == escape) {
                    Some(index) => {
                        string.extend(chars.next().and("\n\t\r\\'\"\x07\x08\x0c\x0b".chars().nth(index)))
                    }
                    None => string.push('\\'),
                }
                continue;
            }
        };
        let code = rest.get(digits.clone()).and_then(|digits| u32::from_str_radix(digits, radix).ok());
        string.push(code.and_then(char::from_u32).ok_or_else(|| failure(&["a string has a bad escape"]))?);
        chars = rest[digits.end..].chars();
    }
    fail(&["a string is not closed"])
}
