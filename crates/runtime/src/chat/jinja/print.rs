//! Python's `str`, `repr` and `json.dumps`.

use std::{fmt::Write, rc::Rc};

use minnow_engine::Result;

use super::{Budget, Shape, Text, Value, arguments::Arguments, fail, sequences, text::Writer};

/// Rust turns to an exponent where Python does, but writes it with no plus and no padding.
fn float(number: f64) -> String {
    let text = format!("{number:?}");
    match text.split_once('e').map(|(digits, power)| (digits, power.parse::<i32>())) {
        Some((digits, Ok(power))) => format!("{digits}e{power:+03}"),
        _ => text.to_ascii_lowercase(),
    }
}

fn is_printable(letter: char) -> bool {
    // Rust escapes what Python does, so long as the character does not come first.
    matches!(letter, ' '..='~') || String::from_iter(['a', letter]).escape_debug().count() == 2
}

impl Value {
    /// Python's `str`.
    pub(super) fn to_text(&self, budget: &Budget) -> Result<Rc<Text>> {
        if let Self::Text(text) = self {
            return Ok(text.clone());
        }
        let mut out = Writer::new(budget);
        out.print(self)?;
        out.finish()?.string().cloned()
    }
}

impl Writer<'_> {
    pub fn print(&mut self, value: &Value) -> Result<()> {
        match value {
            Value::Undefined => Ok(()),
            Value::Text(text) => self.whole(text),
            _ => self.represent(value),
        }
    }

    pub fn represent(&mut self, value: &Value) -> Result<()> {
        self.budget.step()?;
        match value {
            Value::Undefined => self.own("Undefined"),
            Value::None => self.own("None"),
            Value::Bool(flag) => self.own(if *flag { "True" } else { "False" }),
            Value::Int(int) => self.own(&int.to_string()),
            Value::Float(number) => self.own(&float(*number)),
            Value::Text(text) => self.quote(text),
            Value::Items(shape @ (Shape::List | Shape::Tuple | Shape::Dict), items) => {
                let (open, close) = match shape {
                    Shape::Dict => ("{", "}"),
                    Shape::Tuple => ("(", if items.len() == 1 { ",)" } else { ")" }),
                    _ => ("[", "]"),
                };
                self.own(open)?;
                for (index, item) in items.iter().enumerate() {
                    if index > 0 {
                        self.own(if *shape == Shape::Dict && index % 2 == 1 { ": " } else { ", " })?;
                    }
                    self.represent(item)?;
                }
                self.own(close)
            }
            // Python shows the insides of these, often with an address, which no prompt is meant to have.
            _ => self.own(&["<", value.kind(), ">"].concat()),
        }
    }

    fn quote(&mut self, text: &Text) -> Result<()> {
        let quote = if text.contains('\'') && !text.contains('"') { "\"" } else { "'" };
        self.own(quote)?;
        self.respelled(text, &mut |letter, out| {
            let code = letter as u32;
            _ = match letter {
                '\n' | '\r' | '\t' | '\\' => write!(out, "{}", letter.escape_default()),
                '\'' if quote == "'" => out.write_str("\\'"),
                _ if is_printable(letter) => out.write_char(letter),
                ..='\u{ff}' => write!(out, "\\x{code:02x}"),
                '\u{100}'..='\u{ffff}' => write!(out, "\\u{code:04x}"),
                _ => write!(out, "\\U{code:08x}"),
            };
        })?;
        self.own(quote)
    }
}

struct Json<'a> {
    out: Writer<'a>,
    is_ascii: bool,
    indent: Option<Rc<Text>>,
    /// Between items, and after a key.
    separators: [Rc<Text>; 2],
    sorts_keys: bool,
}

pub fn to_json(value: &Value, arguments: &Arguments, budget: &Budget) -> Result<Value> {
    let [is_ascii, indent, separators, sorts_keys] =
        arguments.bind(["ensure_ascii", "indent", "separators", "sort_keys"])?;
    let indent = indent.given().map(|indent| indentation(indent, budget)).transpose()?;
    let separators = match separators
        .given()
        .map(|pair| pair.iterate(budget))
        .transpose()?
        .as_deref()
        .map(|pair| &pair[..])
    {
        None => [if indent.is_some() { "," } else { ", " }, ": "].map(|text| Rc::new(Text::new(text, false))),
        Some([item, key]) => [item.string()?.clone(), key.string()?.clone()],
        Some(_) => return fail(&["tojson needs two separators"]),
    };
    let (is_ascii, sorts_keys) = (is_ascii.is_true(), sorts_keys.is_true());
    let mut json = Json { out: Writer::new(budget), is_ascii, indent, separators, sorts_keys };
    json.value(value, 0)?;
    json.out.finish()
}

/// A string, or so many spaces.
pub fn indentation(width: &Value, budget: &Budget) -> Result<Rc<Text>> {
    match width {
        Value::Text(text) => Ok(text.clone()),
        _ => super::operators::calculate(&Value::text(" ", false), "*", width, budget)?.string().cloned(),
    }
}

impl Json<'_> {
    fn value(&mut self, value: &Value, depth: usize) -> Result<()> {
        self.out.budget.step()?;
        match value {
            Value::None => self.out.own("null"),
            Value::Bool(flag) => self.out.own(if *flag { "true" } else { "false" }),
            Value::Float(number) if number.is_nan() => self.out.own("NaN"),
            Value::Float(f64::INFINITY) => self.out.own("Infinity"),
            Value::Float(f64::NEG_INFINITY) => self.out.own("-Infinity"),
            Value::Int(_) | Value::Float(_) => self.out.represent(value),
            Value::Text(text) => self.string(text),
            Value::Items(Shape::List | Shape::Tuple, items) => self.group(items, false, depth),
            Value::Items(Shape::Dict, _) => {
                let mut entries = sequences::entries(value, self.out.budget)?;
                if self.sorts_keys {
                    entries =
                        sequences::sorted(&entries, false, &|entry| Ok(entry.clone()), self.out.budget)?;
                }
                self.group(&entries, true, depth)
            }
            _ => Err(value.is_not("JSON")),
        }
    }

    /// The items of a dict are tuples of a key and a value.
    fn group(&mut self, items: &[Value], is_dict: bool, depth: usize) -> Result<()> {
        self.out.own(if is_dict { "{" } else { "[" })?;
        for (index, mut item) in items.iter().enumerate() {
            if index > 0 {
                self.out.whole(&self.separators[0])?;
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
        self.out.own(if is_dict { "}" } else { "]" })
    }

    fn key(&mut self, key: &Value) -> Result<()> {
        match key {
            Value::Text(text) => self.string(text)?,
            Value::Items(..) => return Err(key.is_not("a key in JSON")),
            _ => self.out.own("\"").and_then(|()| self.value(key, 0)).and_then(|()| self.out.own("\""))?,
        }
        self.out.whole(&self.separators[1])
    }

    fn new_line(&mut self, depth: usize) -> Result<()> {
        let Some(indent) = &self.indent else { return Ok(()) };
        self.out.own("\n")?;
        (0..depth).try_for_each(|_| self.out.whole(indent))
    }

    fn string(&mut self, text: &Text) -> Result<()> {
        self.out.own("\"")?;
        self.out.respelled(text, &mut |letter, out| match letter {
            '\n' | '\r' | '\t' | '\\' | '"' => out.extend(letter.escape_default()),
            '\x08' => out.push_str("\\b"),
            '\x0c' => out.push_str("\\f"),
            _ if letter < ' ' || self.is_ascii && letter > '~' => {
                letter.encode_utf16(&mut [0; 2]).iter().for_each(|unit| _ = write!(out, "\\u{unit:04x}"));
            }
            _ => out.push(letter),
        })?;
        self.out.own("\"")
    }
}
