//! Strings that know which of their bytes came from the input.

use std::{
    ops::{Deref, Range},
    rc::Rc,
};

use minnow_engine::Result;

use super::{Budget, Value};

#[derive(Default)]
pub struct Text {
    string: String,
    /// For each byte, whether it came from the input and not from the template.
    is_foreign: Vec<bool>,
    /// Jinja's `Markup`, which escapes what is added to it.
    pub(super) is_markup: bool,
}

/// Python's white space.
pub fn is_space(letter: char) -> bool {
    letter.is_whitespace() || matches!(letter, '\x1c'..='\x1f')
}

impl Deref for Text {
    type Target = str;

    fn deref(&self) -> &str {
        &self.string
    }
}

impl Text {
    pub fn new(string: &str, is_foreign: bool) -> Self {
        Self { string: string.into(), is_foreign: vec![is_foreign; string.len()], is_markup: false }
    }

    /// The stretches of one origin, each with whether it came from the input.
    pub fn runs(&self) -> impl Iterator<Item = (&str, bool)> {
        let mut start = 0;
        self.is_foreign.chunk_by(bool::eq).map(move |run| {
            start += run.len();
            (&self.string[start - run.len()..start], run[0])
        })
    }

    /// `part` is a slice of this text.
    fn range_of(&self, part: &str) -> Range<usize> {
        let start = part.as_ptr().addr() - self.string.as_ptr().addr();
        start..start + part.len()
    }

    /// A slice of this text as a value.
    pub(super) fn part(&self, part: &str, budget: &Budget) -> Result<Value> {
        let mut out = Writer::new(budget);
        out.text.is_markup = self.is_markup;
        out.part(self, part)?;
        out.finish()
    }
}

/// Builds a [`Text`], and pays for it.
pub struct Writer<'a> {
    pub text: Text,
    pub budget: &'a Budget,
}

impl<'a> Writer<'a> {
    pub fn new(budget: &'a Budget) -> Self {
        Self { text: Text::default(), budget }
    }

    fn push(&mut self, string: &str, is_foreign: bool) -> Result<()> {
        self.budget.spend(string.len() + 1, 2)?;
        self.text.string.push_str(string);
        self.text.is_foreign.resize(self.text.string.len(), is_foreign);
        Ok(())
    }

    /// Adds text that is not from the input.
    pub fn own(&mut self, string: &str) -> Result<()> {
        self.push(string, false)
    }

    /// Adds `part`, a slice of `text`.
    pub fn part(&mut self, text: &Text, part: &str) -> Result<()> {
        self.budget.spend(part.len() + 1, 2)?;
        self.text.string.push_str(part);
        self.text.is_foreign.extend_from_slice(&text.is_foreign[text.range_of(part)]);
        Ok(())
    }

    pub fn whole(&mut self, text: &Text) -> Result<()> {
        self.part(text, text)
    }

    /// Adds what `spell` writes for each character, with that character's origin.
    pub fn respelled(&mut self, text: &Text, spell: &mut dyn FnMut(char, &mut String)) -> Result<()> {
        let mut spelled = String::new();
        self.budget.spend(text.len(), 4)?;
        for (at, letter) in text.char_indices() {
            spelled.clear();
            spell(letter, &mut spelled);
            self.push(&spelled, text.is_foreign[at])?;
        }
        Ok(())
    }

    /// Adds the text escaped for HTML, unless it is markup already.
    pub fn escaped(&mut self, text: &Text) -> Result<()> {
        self.text.is_markup = true;
        self.respelled(text, &mut |letter, out| match letter {
            _ if text.is_markup => out.push(letter),
            '&' => out.push_str("&amp;"),
            '<' => out.push_str("&lt;"),
            '>' => out.push_str("&gt;"),
            '"' => out.push_str("&#34;"),
            '\'' => out.push_str("&#39;"),
            _ => out.push(letter),
        })
    }

    pub fn finish(self) -> Result<Value> {
        self.budget.spend(1, 96)?;
        Ok(Value::Text(Rc::new(self.text)))
    }
}
