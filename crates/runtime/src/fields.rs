//! Validates the fields of a JSON object: an unknown field, a wrong type or a value out of range is an error.

use std::ops::RangeInclusive;

use minnow_engine::{Error, Result, bail, error};
use serde_json::{Map, Value};

/// The upper end of a range that has no limit.
pub const UNBOUNDED: i64 = i64::MAX;

pub fn parse_json(text: &str) -> Result<Value> {
    serde_json::from_str(text).map_err(|cause| error!(InvalidArgument, "the arguments are not JSON: {cause}"))
}

/// The error for a value that is not what was `expected`.
pub fn invalid_value(name: &str, expected: &str, found: &Value) -> Error {
    const SHOWN: usize = 60;
    let found = found.to_string();
    let more = if found.chars().nth(SHOWN).is_some() { "…" } else { "" };
    let shown: String = found.chars().take(SHOWN).collect();
    error!(InvalidArgument, "{name} must be {expected}, not {shown}{more}")
}

/// Reads an integer, which JavaScript may have written as a float.
pub fn as_integer(value: &Value) -> Option<i64> {
    value.as_i64().or_else(|| value.as_f64().filter(|x| x.fract() == 0.0 && x.abs() < 9e18).map(|x| x as i64))
}

/// Reads one string, or a list of strings.
pub fn one_or_more<T>(value: &Value, read: impl Fn(&str) -> Option<T>) -> Option<Vec<T>> {
    let items = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
    items.iter().map(|item| read(item.as_str()?)).collect()
}

/// Reads an object one field at a time. [`finish`](Self::finish) then rejects any field that was not asked
/// for.
pub struct Fields<'a> {
    /// What a field is called in errors.
    noun: &'a str,
    object: Option<&'a Map<String, Value>>,
    known: Vec<&'static str>,
}

impl<'a> Fields<'a> {
    /// Null stands for an empty object.
    pub fn new(value: &'a Value, name: &str, noun: &'a str) -> Result<Self> {
        match value {
            Value::Null | Value::Object(_) => Ok(Self { noun, object: value.as_object(), known: Vec::new() }),
            other => Err(invalid_value(name, "an object", other)),
        }
    }

    /// The options of a call.
    pub(crate) fn of_options(options: &'a Value) -> Result<Self> {
        Self::new(options, "the options", "option")
    }

    /// A null field counts as absent.
    pub fn raw(&mut self, name: &'static str) -> Option<&'a Value> {
        self.known.push(name);
        self.object?.get(name).filter(|value| !value.is_null())
    }

    pub fn read<T>(
        &mut self,
        name: &'static str,
        expected: &str,
        read: impl FnOnce(&'a Value) -> Option<T>,
    ) -> Result<Option<T>> {
        self.raw(name)
            .map(|value| read(value).ok_or_else(|| invalid_value(name, expected, value)))
            .transpose()
    }

    pub fn flag(&mut self, name: &'static str) -> Result<Option<bool>> {
        self.read(name, "true or false", Value::as_bool)
    }

    pub fn text(&mut self, name: &'static str) -> Result<Option<&'a str>> {
        self.read(name, "a string", Value::as_str)
    }

    /// Reads a list. An error names the item that caused it.
    pub fn list<T>(&mut self, name: &'static str, read: fn(&Value) -> Result<T>) -> Result<Vec<T>> {
        let items = self.read(name, "a list", Value::as_array)?.into_iter().flatten().enumerate();
        items
            .map(|(index, item)| read(item).map_err(|error| error.within(&format!("{name}[{index}]"))))
            .collect()
    }

    pub fn choice(&mut self, name: &'static str, choices: &[&str]) -> Result<Option<&'a str>> {
        let expected = format!("one of {choices:?}");
        self.read(name, &expected, |value| value.as_str().filter(|text| choices.contains(text)))
    }

    pub fn whole(&mut self, name: &'static str, range: RangeInclusive<i64>) -> Result<Option<i64>> {
        let expected = match *range.end() {
            i64::MAX => format!("a whole number, {} or more", range.start()),
            end => format!("a whole number from {} to {end}", range.start()),
        };
        self.read(name, &expected, |value| as_integer(value).filter(|number| range.contains(number)))
    }

    /// A whole number that is not negative. One too large for a `usize` means "no limit".
    pub fn count(&mut self, name: &'static str, range: RangeInclusive<i64>) -> Result<Option<usize>> {
        Ok(self.whole(name, range)?.map(|count| usize::try_from(count).unwrap_or(usize::MAX)))
    }

    pub fn number(&mut self, name: &'static str, range: RangeInclusive<f32>) -> Result<Option<f32>> {
        let expected = format!("a number from {} to {}", range.start(), range.end());
        self.read(name, &expected, |value| value.as_f64().map(|x| x as f32).filter(|x| range.contains(x)))
    }

    pub fn finish(self) -> Result<()> {
        let mut fields = self.object.into_iter().flatten();
        let unknown = fields.find(|(name, value)| !value.is_null() && !self.known.contains(&name.as_str()));
        let Some((name, _)) = unknown else { return Ok(()) };
        let plain = |name: &str| name.replace(['_', '-'], "").to_ascii_lowercase();
        let hint = match self.known.iter().find(|known| plain(known) == plain(name)) {
            Some(known) => format!("did you mean {known}?"),
            None => format!("the choices are {}", self.known.join(", ")),
        };
        bail!(InvalidArgument, "unknown {} \"{name}\"; {hint}", self.noun)
    }
}
