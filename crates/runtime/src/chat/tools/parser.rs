//! A streaming parser of tool calls. It takes a reply that may be unfinished, and converts the arguments to
//! JSON.
//!
//! The grammar has already validated the text, so anything that fails to parse is merely unfinished. The
//! result for a longer text always extends the result for a shorter one, so the difference can be streamed.

use serde_json::Value;

use super::{
    Tool, ToolCallFormat,
    format::{ArgumentSyntax, TAG_END, TAG_START},
    grammar::is_bare_text,
};

#[derive(Debug, Default)]
pub struct PartialToolCall {
    pub name: String,
    /// JSON, or a prefix of it.
    pub arguments: String,
}

/// Splits `text` at `marker`. If the marker is absent, the first part leaves out any ending that could still
/// become it.
pub fn split_at_marker<'a>(text: &'a str, marker: &str) -> (&'a str, Option<&'a str>) {
    if let Some((before, after)) = text.split_once(marker) {
        return (before, Some(after));
    }
    let held = (1..marker.len()).rev().find_map(|length| text.strip_suffix(marker.get(..length)?));
    (held.unwrap_or(text), None)
}

/// Each method returns `None` if the text runs out.
struct Parser<'a> {
    rest: &'a str,
    json: String,
}

impl<'a> Parser<'a> {
    fn expect(&mut self, text: &str) -> Option<()> {
        self.rest = self.rest.strip_prefix(text)?;
        Some(())
    }

    fn until(&mut self, ends: &[char]) -> Option<&'a str> {
        let (word, rest) = self.rest.split_at(self.rest.find(ends)?);
        self.rest = rest;
        Some(word)
    }

    fn key(&mut self, end: char) -> Option<&'a str> {
        let key = self.until(&[end])?;
        self.rest = &self.rest[1..];
        self.json += &format!("{}\"{key}\":", if self.json.ends_with('{') { "" } else { "," });
        Some(key)
    }

    fn bare_text(&mut self, end: &str) -> Option<()> {
        let (text, rest) = split_at_marker(self.rest, end);
        let quoted = Value::from(text).to_string();
        self.json += &quoted[..quoted.len() - 1];
        self.rest = rest?;
        self.json.push('"');
        Some(())
    }

    /// Parses a JSON value, or Python's `True` or `False`.
    fn value(&mut self) -> Option<()> {
        if !self.rest.starts_with(['"', '[', '{']) {
            let Some(word) = self.until(&[',', ')', ']', '}', '\n']) else {
                // The search for duplicates must see an unfinished number. A word may yet be respelt.
                self.json
                    .extend(self.rest.starts_with(|ch: char| !ch.is_ascii_uppercase()).then_some(self.rest));
                return None;
            };
            self.json += match word {
                "True" => "true",
                "False" => "false",
                word => word,
            };
            return Some(());
        }
        let mut depth = 0;
        let mut is_quoted = false;
        let mut is_escaped = false;
        for (at, ch) in self.rest.char_indices() {
            self.json.push(ch);
            match ch {
                _ if is_escaped => is_escaped = false,
                '\\' => is_escaped = true,
                '"' => is_quoted = !is_quoted,
                '[' | '{' if !is_quoted => depth += 1,
                ']' | '}' if !is_quoted => depth -= 1,
                _ => {}
            }
            if depth == 0 && !is_quoted {
                self.rest = &self.rest[at + 1..];
                return Some(());
            }
        }
        None
    }

    fn python(&mut self) -> Option<()> {
        self.json.push('{');
        while !self.rest.starts_with(')') {
            self.rest = self.rest.trim_start_matches([',', ' ']);
            self.key('=')?;
            self.value()?;
        }
        self.json.push('}');
        Some(())
    }

    fn tags(&mut self, schema: &Value) -> Option<()> {
        self.json.push('{');
        while !self.rest.starts_with("</") {
            self.expect(TAG_START)?;
            let key = self.key('>')?;
            self.expect("\n")?;
            match is_bare_text(&schema["properties"][key]) {
                true => self.bare_text(TAG_END)?,
                false => self.value().and_then(|()| self.expect(TAG_END))?,
            }
        }
        self.json.push('}');
        Some(())
    }

    /// JSON whose keys may have no quotes, and whose strings may have Gemma's. Any depth of it may be plain JSON.
    fn gemma(&mut self, quote: &str) -> Option<()> {
        let mut open = Vec::new();
        loop {
            let next = self.rest.chars().next()?;
            let wants_key = open.last() == Some(&'{') && self.json.ends_with(['{', ',']);
            match next {
                ' ' => self.rest = &self.rest[1..],
                '{' | '[' | '}' | ']' | ',' | ':' => {
                    match next {
                        '{' | '[' => open.push(next),
                        '}' | ']' => drop(open.pop()),
                        _ => {}
                    }
                    self.json.push(next);
                    self.rest = &self.rest[1..];
                }
                '<' => self.expect(quote).and_then(|()| self.bare_text(quote))?,
                _ if wants_key && next != '"' => {
                    let key = self.until(&[':'])?;
                    self.json += &format!("\"{key}\"");
                }
                _ => self.value()?,
            }
            if open.is_empty() {
                return Some(());
            }
        }
    }
}

impl ToolCallFormat {
    /// `text` is what follows the opener.
    pub fn parse(&self, text: &str, tools: &[Tool]) -> Vec<PartialToolCall> {
        let mut parser = Parser { rest: text, json: String::new() };
        let mut calls = Vec::new();
        let mut parse_call = |before: &str| {
            parser.expect(before)?;
            parser.expect(self.before_name)?;
            let name = parser.until(&['"', '>', '[', '(', '{'])?;
            let tool = tools.iter().find(|tool| tool.name == name)?;
            let arguments_end = parser.expect(self.after_name).and_then(|()| match self.syntax {
                ArgumentSyntax::Json => parser.value(),
                ArgumentSyntax::Python => parser.python(),
                ArgumentSyntax::Tags => parser.tags(tool.arguments_schema().0),
                ArgumentSyntax::Gemma(quote) => parser.gemma(quote),
            });
            calls.push(PartialToolCall { name: name.into(), arguments: std::mem::take(&mut parser.json) });
            arguments_end.and_then(|()| parser.expect(self.after_arguments))
        };
        let mut before = Some(self.start);
        while let Some(text) = before {
            before = parse_call(text).and(self.between);
        }
        calls
    }
}
