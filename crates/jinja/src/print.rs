//! Python's `str`, `repr` and `json.dumps`.

use std::{fmt::Write, rc::Rc};

use crate::{
    Budget, Collection, Result, Text, Value, arguments::Arguments, fail, sequence_filters, text::TextBuilder,
};

/// Python's `repr` of a float. Rust switches to an exponent at the same point, but writes it with no plus
/// sign or padding.
fn float(number: f64) -> String {
    let text = format!("{number:?}");
    match text.split_once('e').map(|(digits, power)| (digits, power.parse::<i32>())) {
        Some((digits, Ok(power))) => format!("{digits}e{power:+03}"),
        _ => text.to_ascii_lowercase(),
    }
}

fn is_printable(ch: char) -> bool {
    // Rust escapes what Python does, so long as the character does not come first.
    matches!(ch, ' '..='~') || String::from_iter(['a', ch]).escape_debug().count() == 2
}

impl Value {
    /// Python's `str`.
    pub(crate) fn to_text(&self, budget: &Budget) -> Result<Rc<Text>> {
        if let Self::Text(text) = self {
            return Ok(text.clone());
        }
        let mut out = TextBuilder::new(budget);
        out.print(self)?;
        out.finish()?.string().cloned()
    }
}

impl TextBuilder<'_> {
    pub fn print(&mut self, value: &Value) -> Result<()> {
        match value {
            Value::Undefined => Ok(()),
            Value::Text(text) => self.push_text(text),
            _ => self.repr(value),
        }
    }

    pub fn repr(&mut self, value: &Value) -> Result<()> {
        self.budget.step()?;
        match value {
            Value::Undefined => self.push_literal("Undefined"),
            Value::None => self.push_literal("None"),
            Value::Bool(flag) => self.push_literal(if *flag { "True" } else { "False" }),
            Value::Int(int) => self.push_literal(&int.to_string()),
            Value::Float(number) => self.push_literal(&float(*number)),
            Value::Text(text) => self.quote(text),
            Value::Items(kind @ (Collection::List | Collection::Tuple | Collection::Dict), items) => {
                let (open, close) = match kind {
                    Collection::Dict => ("{", "}"),
                    Collection::Tuple => ("(", if items.len() == 1 { ",)" } else { ")" }),
                    _ => ("[", "]"),
                };
                self.push_literal(open)?;
                for (index, item) in items.iter().enumerate() {
                    if index > 0 {
                        self.push_literal(if *kind == Collection::Dict && index % 2 == 1 {
                            ": "
                        } else {
                            ", "
                        })?;
                    }
                    self.repr(item)?;
                }
                self.push_literal(close)
            }
            // Python would print internals here, often with an address, which no template means to output.
            _ => self.push_literal(&["<", value.type_name(), ">"].concat()),
        }
    }

    fn quote(&mut self, text: &Text) -> Result<()> {
        let quote = if text.contains('\'') && !text.contains('"') { "\"" } else { "'" };
        self.push_literal(quote)?;
        self.push_mapped(text, &mut |ch, out| {
            let code = ch as u32;
            _ = match ch {
                '\n' | '\r' | '\t' | '\\' => write!(out, "{}", ch.escape_default()),
                '\'' if quote == "'" => out.write_str("\\'"),
                _ if is_printable(ch) => out.write_char(ch),
                ..='\u{ff}' => write!(out, "\\x{code:02x}"),
                '\u{100}'..='\u{ffff}' => write!(out, "\\u{code:04x}"),
                _ => write!(out, "\\U{code:08x}"),
            };
        })?;
        self.push_literal(quote)
    }
}

struct JsonWriter<'a> {
    out: TextBuilder<'a>,
    is_ascii: bool,
    indent: Option<Rc<Text>>,
    /// The separator between items, and the one after a key.
    separators: [Rc<Text>; 2],
    sorts_keys: bool,
}

pub fn to_json(value: &Value, arguments: &Arguments, budget: &Budget) -> Result<Value> {
    let [is_ascii, indent, separators, sorts_keys] =
        arguments.bind(["ensure_ascii", "indent", "separators", "sort_keys"])?;
    let indent = indent.as_option().map(|indent| indentation(indent, budget)).transpose()?;
    let separators = match separators
        .as_option()
        .map(|pair| pair.iterate(budget))
        .transpose()?
        .as_deref()
        .map(|pair| &pair[..])
    {
        None => [if indent.is_some() { "," } else { ", " }, ": "].map(|text| Rc::new(Text::new(text, false))),
        Some([item, key]) => [item.string()?.clone(), key.string()?.clone()],
        Some(_) => return fail(&["tojson needs two separators"]),
    };
    let is_ascii = is_ascii.is_truthy();
    let sorts_keys = sorts_keys.is_truthy();
    let mut json = JsonWriter { out: TextBuilder::new(budget), is_ascii, indent, separators, sorts_keys };
    json.value(value, 0)?;
    json.out.finish()
}

/// An `indent` argument as text: a string is itself, and a number is that many spaces.
pub fn indentation(width: &Value, budget: &Budget) -> Result<Rc<Text>> {
    match width {
        Value::Text(text) => Ok(text.clone()),
        _ => crate::operators::binary_op(&Value::text(" ", false), "*", width, budget)?.string().cloned(),
    }
}

impl JsonWriter<'_> {
    fn value(&mut self, value: &Value, depth: usize) -> Result<()> {
        self.out.budget.step()?;
        match value {
            Value::None => self.out.push_literal("null"),
            Value::Bool(flag) => self.out.push_literal(if *flag { "true" } else { "false" }),
            Value::Float(number) if number.is_nan() => self.out.push_literal("NaN"),
            Value::Float(f64::INFINITY) => self.out.push_literal("Infinity"),
            Value::Float(f64::NEG_INFINITY) => self.out.push_literal("-Infinity"),
            Value::Int(_) | Value::Float(_) => self.out.repr(value),
            Value::Text(text) => self.string(text),
            Value::Items(Collection::List | Collection::Tuple, items) => self.container(items, false, depth),
            Value::Items(Collection::Dict, _) => {
                let mut entries = sequence_filters::entries(value, self.out.budget)?;
                if self.sorts_keys {
                    entries = sequence_filters::sorted(
                        &entries,
                        false,
                        &|entry| Ok(entry.clone()),
                        self.out.budget,
                    )?;
                }
                self.container(&entries, true, depth)
            }
            _ => Err(value.type_error("JSON")),
        }
    }

    /// Writes an array or an object. For an object, `items` are `(key, value)` tuples.
    fn container(&mut self, items: &[Value], is_dict: bool, depth: usize) -> Result<()> {
        self.out.push_literal(if is_dict { "{" } else { "[" })?;
        for (index, mut item) in items.iter().enumerate() {
            if index > 0 {
                self.out.push_text(&self.separators[0])?;
            }
            self.new_line(depth + 1)?;
            if let (true, Value::Items(_, entry)) = (is_dict, item) {
                self.key(&entry[0])?;
                item = &entry[1];
            }
            self.value(item, depth + 1)?;
        }
        if !items.is_empty() {
            self.new_line(depth)?;
        }
        self.out.push_literal(if is_dict { "}" } else { "]" })
    }

    fn key(&mut self, key: &Value) -> Result<()> {
        match key {
            Value::Text(text) => self.string(text)?,
            Value::Items(..) => return Err(key.type_error("a key in JSON")),
            _ => self
                .out
                .push_literal("\"")
                .and_then(|()| self.value(key, 0))
                .and_then(|()| self.out.push_literal("\""))?,
        }
        self.out.push_text(&self.separators[1])
    }

    fn new_line(&mut self, depth: usize) -> Result<()> {
        let Some(indent) = &self.indent else { return Ok(()) };
        self.out.push_literal("\n")?;
        (0..depth).try_for_each(|_| self.out.push_text(indent))
    }

    fn string(&mut self, text: &Text) -> Result<()> {
        self.out.push_literal("\"")?;
        self.out.push_mapped(text, &mut |ch, out| match ch {
            '\n' | '\r' | '\t' | '\\' | '"' => out.extend(ch.escape_default()),
            '\x08' => out.push_str("\\b"),
            '\x0c' => out.push_str("\\f"),
            _ if ch < ' ' || self.is_ascii && ch > '~' => {
                ch.encode_utf16(&mut [0; 2]).iter().for_each(|unit| _ = write!(out, "\\u{unit:04x}"));
            }
            _ => out.push(ch),
        })?;
        self.out.push_literal("\"")
    }
}
