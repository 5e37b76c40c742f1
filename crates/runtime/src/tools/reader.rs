//! Reads tool calls from a reply that may not have ended, and turns their arguments into JSON.
//!
//! The grammar has checked the text, so whatever does not fit here is unfinished. A longer text only ever adds
//! to what a shorter one gave.

use serde_json::Value;

use super::{
    Format, Tool,
    format::{Dialect, GEMMA_QUOTE, TAG_END, TAG_START},
    rules::is_bare_text,
};

#[derive(Debug, Default)]
pub struct Call {
    pub name: String,
    /// JSON, or the start of it.
    pub arguments: String,
}

/// The text before `marker`, and that after it if it is there. An end that may become the marker is held back.
pub fn before_marker<'a>(text: &'a str, marker: &str) -> (&'a str, Option<&'a str>) {
    if let Some((before, after)) = text.split_once(marker) {
        return (before, Some(after));
    }
    let held = (1..marker.len()).rev().find_map(|length| text.strip_suffix(marker.get(..length)?));
    (held.unwrap_or(text), None)
}

/// Each method gives `None` where the text runs out.
struct Reader<'a> {
    rest: &'a str,
    json: String,
}

impl<'a> Reader<'a> {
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
        let (text, rest) = before_marker(self.rest, end);
        let quoted = Value::from(text).to_string();
        self.json += &quoted[..quoted.len() - 1];
        self.rest = rest?;
        self.json.push('"');
        Some(())
    }

    /// JSON, or one of Python's words.
    fn value(&mut self) -> Option<()> {
        if !self.rest.starts_with(['"', '[', '{']) {
            let word = self.until(&[',', ')', ']', '}', '\n'])?;
            self.json += match word {
                "True" => "true",
                "False" => "false",
                word => word,
            };
            return Some(());
        }
        let (mut depth, mut is_quoted, mut is_escaped) = (0, false, false);
        for (at, letter) in self.rest.char_indices() {
            self.json.push(letter);
            match letter {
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
    fn gemma(&mut self) -> Option<()> {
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
                '<' => self.expect(GEMMA_QUOTE).and_then(|()| self.bare_text(GEMMA_QUOTE))?,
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

impl Format {
    /// `text` is what follows the opener.
    pub fn read(&self, text: &str, tools: &[Tool]) -> Vec<Call> {
        let (mut reader, mut calls) = (Reader { rest: text, json: String::new() }, Vec::new());
        let mut read_call = |before: &str| {
            reader.expect(before)?;
            reader.expect(self.before_name)?;
            let name = reader.until(&['"', '>', '[', '(', '{'])?;
            let tool = tools.iter().find(|tool| tool.name == name)?;
            let is_whole = reader.expect(self.after_name).and_then(|()| match self.dialect {
                Dialect::Json => reader.value(),
                Dialect::Python => reader.python(),
                Dialect::Tags => reader.tags(&tool.parameters),
                Dialect::Gemma => reader.gemma(),
            });
            calls.push(Call { name: name.into(), arguments: std::mem::take(&mut reader.json) });
            is_whole.and_then(|()| reader.expect(self.after_arguments))
        };
        let mut before = Some(self.start);
        while let Some(text) = before {
            before = read_call(text).and(self.between);
        }
        calls
    }
}
