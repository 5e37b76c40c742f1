//! Strings with taint tracking: each byte records whether it came from the input or from the template.

use std::{
    ops::{Deref, Range},
    rc::Rc,
};

use crate::{Budget, Result, Value};

#[derive(Default)]
pub struct Text {
    string: String,
    /// For each byte, whether it came from the input and not from the template.
    is_input: Vec<bool>,
    /// Jinja's `Markup`, which escapes what is added to it.
    pub(crate) is_markup: bool,
}

/// Python's `str.isspace`.
pub fn is_space(ch: char) -> bool {
    ch.is_whitespace() || matches!(ch, '\x1c'..='\x1f')
}

impl Deref for Text {
    type Target = str;

    fn deref(&self) -> &str {
        &self.string
    }
}

impl Text {
    pub fn new(string: &str, is_input: bool) -> Self {
        Self { string: string.into(), is_input: vec![is_input; string.len()], is_markup: false }
    }

    /// Splits the text into runs of one origin, each with whether it came from the input.
    pub fn runs_by_origin(&self) -> impl Iterator<Item = (&str, bool)> {
        let mut start = 0;
        self.is_input.chunk_by(bool::eq).map(move |run| {
            start += run.len();
            (&self.string[start - run.len()..start], run[0])
        })
    }

    /// The byte range of `part`, which must borrow from this text.
    fn range_of(&self, part: &str) -> Range<usize> {
        let start = part.as_ptr().addr() - self.string.as_ptr().addr();
        start..start + part.len()
    }

    /// Copies `part`, which must borrow from this text, into a value with the same origins.
    pub(crate) fn substring(&self, part: &str, budget: &Budget) -> Result<Value> {
        let mut out = TextBuilder::new(budget);
        out.text.is_markup = self.is_markup;
        out.push_slice(self, part)?;
        out.finish()
    }
}

/// Builds a [`Text`], and charges the budget for it.
pub struct TextBuilder<'a> {
    pub text: Text,
    pub budget: &'a Budget,
}

impl<'a> TextBuilder<'a> {
    pub fn new(budget: &'a Budget) -> Self {
        Self { text: Text::default(), budget }
    }

    fn push(&mut self, string: &str, is_input: bool) -> Result<()> {
        self.budget.spend(string.len() + 1, 2)?;
        self.text.string.push_str(string);
        self.text.is_input.resize(self.text.string.len(), is_input);
        Ok(())
    }

    /// Appends text that does not come from the input.
    pub fn push_literal(&mut self, string: &str) -> Result<()> {
        self.push(string, false)
    }

    /// Appends `part`, which must borrow from `text`, with its origins.
    pub fn push_slice(&mut self, text: &Text, part: &str) -> Result<()> {
        self.budget.spend(part.len() + 1, 2)?;
        self.text.string.push_str(part);
        self.text.is_input.extend_from_slice(&text.is_input[text.range_of(part)]);
        Ok(())
    }

    pub fn push_text(&mut self, text: &Text) -> Result<()> {
        self.push_slice(text, text)
    }

    /// Appends what `map` writes for each character, with that character's origin.
    pub fn push_mapped(&mut self, text: &Text, map: &mut dyn FnMut(char, &mut String)) -> Result<()> {
        let mut mapped = String::new();
        self.budget.spend(text.len(), 4)?;
        for (at, ch) in text.char_indices() {
            mapped.clear();
            map(ch, &mut mapped);
            self.push(&mapped, text.is_input[at])?;
        }
        Ok(())
    }

    /// Appends the text, escaped for HTML unless it is markup already.
    pub fn push_escaped(&mut self, text: &Text) -> Result<()> {
        self.text.is_markup = true;
        self.push_mapped(text, &mut |ch, out| match ch {
            _ if text.is_markup => out.push(ch),
            '&' => out.push_str("&amp;"),
            '<' => out.push_str("&lt;"),
            '>' => out.push_str("&gt;"),
            '"' => out.push_str("&#34;"),
            '\'' => out.push_str("&#39;"),
            _ => out.push(ch),
        })
    }

    pub fn finish(self) -> Result<Value> {
        self.budget.spend(1, 96)?;
        Ok(Value::Text(Rc::new(self.text)))
    }
}
