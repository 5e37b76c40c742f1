//! The methods of Python's strings, dicts and lists.

use std::rc::Rc;

use crate::{
    Budget, Collection, Result, Text, Value,
    arguments::Arguments,
    fail, formatting, sequence_filters,
    text::{TextBuilder, is_space},
};

/// The names of a value's methods, separated by spaces.
pub fn names(value: &Value) -> &'static str {
    match value {
        Value::Text(_) => {
            "split strip lstrip rstrip startswith endswith replace rsplit splitlines join find rfind index count \
             format upper lower title capitalize removeprefix removesuffix partition rpartition isspace isdigit \
             isalpha isalnum islower isupper"
        }
        Value::Items(Collection::Dict, _) => "get items keys values copy",
        Value::Items(Collection::List | Collection::Tuple, _) => "count index",
        Value::Loop(..) => "cycle",
        _ => "",
    }
}

/// `name` is one of the value's [`names`].
pub fn call(value: &Value, name: &str, arguments: &Arguments, budget: &Budget) -> Result<Value> {
    match value {
        Value::Text(text) => call_string_method(text, name, arguments, budget),
        Value::Loop(_, index) => match index.checked_rem(arguments.positional.len()) {
            Some(position) => Ok(arguments.positional[position].clone()),
            None => fail(&["cycle needs an argument"]),
        },
        Value::Items(Collection::Dict, items) => {
            let [key, default] = arguments.bind(["", ""])?;
            let column = |first| items.iter().skip(first).step_by(2).cloned().collect();
            match name {
                "get" => Ok(match key.find_key(items.pairs(), budget)? {
                    Some(index) => items[2 * index + 1].clone(),
                    None if arguments.positional.len() == 2 => default.clone(),
                    None => Value::None,
                }),
                "items" => Value::items(Collection::View, sequence_filters::entries(value, budget)?, budget),
                "keys" | "values" => {
                    Value::items(Collection::View, column(usize::from(name == "values")), budget)
                }
                _ => Ok(value.clone()),
            }
        }
        _ => {
            let [wanted] = arguments.bind([""])?;
            let mut count = 0;
            for (index, item) in (0..).zip(value.iterate(budget)?.iter()) {
                count += i64::from(item.equals(wanted, budget)?);
                if count > 0 && name == "index" {
                    return Ok(Value::Int(index));
                }
            }
            if name == "index" { fail(&["the item is not in the list"]) } else { Ok(Value::Int(count)) }
        }
    }
}

pub fn call_string_method(
    text: &Rc<Text>,
    name: &str,
    arguments: &Arguments,
    budget: &Budget,
) -> Result<Value> {
    budget.scan(text)?;
    match name {
        "format" => formatting::braces(text, arguments, budget),
        "split" | "rsplit" => {
            let [separator, max_count] = arguments.bind(["sep", "maxsplit"])?;
            substrings(
                text,
                &split(text, separator, max_count.int_or(-1)?, name == "rsplit", budget)?,
                Collection::List,
                budget,
            )
        }
        "splitlines" => {
            let [keeps_ends] = arguments.bind(["keepends"])?;
            substrings(text, &lines(text, keeps_ends.is_truthy(), budget)?, Collection::List, budget)
        }
        "replace" => {
            let [old, new, max_count] = arguments.bind(["", "", "count"])?;
            replace(text, old.string()?, new.string()?, max_count.int_or(-1)?, budget)
        }
        "strip" | "lstrip" | "rstrip" => strip(text, name, arguments.bind(["chars"])?[0], budget),
        "join" => {
            let items = arguments.bind([""])?[0].iterate(budget)?;
            items.iter().try_for_each(|item| item.string().map(drop))?;
            sequence_filters::join(&items, text, budget)
        }
        "startswith" | "endswith" => {
            let [ends] = arguments.bind([""])?;
            let ends = if let Value::Items(Collection::Tuple, ends) = ends {
                &ends[..]
            } else {
                std::slice::from_ref(ends)
            };
            for end in ends {
                let end = &end.string()?[..];
                budget.spend(end.len() + Budget::STEP, 1)?;
                if if name == "startswith" { text.starts_with(end) } else { text.ends_with(end) } {
                    return Ok(Value::Bool(true));
                }
            }
            Ok(Value::Bool(false))
        }
        "upper" | "lower" | "title" | "capitalize" => {
            arguments.bind([])?;
            let starts_word =
                |previous: char| name == "title" && !previous.is_lowercase() && !previous.is_uppercase();
            change_case(text, name != "lower", &|previous| name == "upper" || starts_word(previous), budget)
        }
        _ if name.starts_with("is") => arguments.bind([]).map(|[]| Value::Bool(is_all(text, &name[2..]))),
        _ => search(text, name, arguments.bind([""])?[0].string()?, budget),
    }
}

/// Python's `str.isspace`, `str.isdigit` and so on. `class` is the name without its "is".
pub fn is_all(text: &str, class: &str) -> bool {
    let any = |is: fn(char) -> bool| text.chars().any(is);
    let all = |is: fn(char) -> bool| text.chars().all(is);
    match class {
        _ if text.is_empty() => false,
        "space" => all(is_space),
        "digit" => all(char::is_numeric),
        "alpha" => all(char::is_alphabetic),
        "alnum" => all(char::is_alphanumeric),
        "lower" => any(char::is_lowercase) && !any(char::is_uppercase),
        _ => any(char::is_uppercase) && !any(char::is_lowercase),
    }
}

fn substrings(text: &Text, parts: &[&str], kind: Collection, budget: &Budget) -> Result<Value> {
    Value::items(kind, parts.iter().map(|part| text.substring(part, budget)).collect::<Result<_>>()?, budget)
}

/// The methods that look for one string in another.
fn search(text: &Text, name: &str, wanted: &str, budget: &Budget) -> Result<Value> {
    budget.scan(wanted)?;
    let found = if matches!(name, "rfind" | "rpartition") { text.rfind(wanted) } else { text.find(wanted) };
    match (name, found) {
        ("count", _) => Ok(Value::Int(text.matches(wanted).count() as i64)),
        ("removeprefix", _) => text.substring(text.strip_prefix(wanted).unwrap_or(text), budget),
        ("removesuffix", _) => text.substring(text.strip_suffix(wanted).unwrap_or(text), budget),
        ("partition" | "rpartition", _) if wanted.is_empty() => fail(&["the separator is empty"]),
        ("partition" | "rpartition", _) => {
            let start = found.unwrap_or(if name == "partition" { text.len() } else { 0 });
            let end = found.map_or(start, |start| start + wanted.len());
            substrings(text, &[&text[..start], &text[start..end], &text[end..]], Collection::Tuple, budget)
        }
        ("index", None) => fail(&["the string was not found"]),
        _ => Ok(Value::Int(found.map_or(-1, |at| text[..at].chars().count() as i64))),
    }
}

fn split<'a>(
    text: &'a str,
    separator: &Value,
    max_count: i64,
    is_reversed: bool,
    budget: &Budget,
) -> Result<Vec<&'a str>> {
    let separator = separator.as_option().map(Value::string).transpose()?.map(|separator| &separator[..]);
    let mut rest = text;
    let mut parts = Vec::new();
    loop {
        let halves = match (separator, is_reversed) {
            (Some(""), _) => return fail(&["the separator is empty"]),
            (Some(separator), false) => rest.split_once(separator),
            (Some(separator), true) => rest.rsplit_once(separator),
            (None, false) => {
                rest = rest.trim_start_matches(is_space);
                rest.split_once(is_space)
            }
            (None, true) => {
                rest = rest.trim_end_matches(is_space);
                rest.rsplit_once(is_space)
            }
        };
        budget.spend(1, Budget::STEP + separator.map_or(0, str::len))?;
        let Some((before, after)) = halves.filter(|_| parts.len() as i64 != max_count) else { break };
        parts.push(if is_reversed { after } else { before });
        rest = if is_reversed { before } else { after };
    }
    parts.extend(Some(rest).filter(|rest| separator.is_some() || !rest.is_empty()));
    if is_reversed {
        parts.reverse();
    }
    Ok(parts)
}

pub fn lines<'a>(text: &'a str, keeps_ends: bool, budget: &Budget) -> Result<Vec<&'a str>> {
    let is_break =
        |ch: char| matches!(ch, '\n'..='\r' | '\x1c'..='\x1e' | '\u{85}' | '\u{2028}' | '\u{2029}');
    let mut rest = text;
    let mut lines = Vec::new();
    while !rest.is_empty() {
        budget.step()?;
        let length = rest.find(is_break).unwrap_or(rest.len());
        let after = &rest[length..];
        let after = after.strip_prefix("\r\n").or(after.strip_prefix(is_break)).unwrap_or(after);
        lines.push(&rest[..if keeps_ends { rest.len() - after.len() } else { length }]);
        rest = after;
    }
    Ok(lines)
}

fn strip(text: &Text, name: &str, chars: &Value, budget: &Budget) -> Result<Value> {
    let chars = chars.as_option().map(Value::string).transpose()?;
    budget.spend(text.len(), chars.map_or(0, |chars| chars.len() / 4))?;
    let is_stripped = |ch: char| chars.map_or(is_space(ch), |chars| chars.contains(ch));
    let kept = if name == "rstrip" { text } else { text.trim_start_matches(is_stripped) };
    text.substring(if name == "lstrip" { kept } else { kept.trim_end_matches(is_stripped) }, budget)
}

pub fn replace(text: &Text, old: &str, new: &Text, max_count: i64, budget: &Budget) -> Result<Value> {
    budget.scan(old)?;
    let mut out = TextBuilder::new(budget);
    let mut copied = 0;
    for (at, _) in text.match_indices(old).take(usize::try_from(max_count).unwrap_or(usize::MAX)) {
        out.push_slice(text, &text[copied..at])?;
        out.push_text(new)?;
        copied = at + old.len();
    }
    out.push_slice(text, &text[copied..])?;
    out.finish()
}

/// Changes case. A character becomes upper case if `is_capital_after` holds for the one before it, and
/// otherwise lower case.
pub fn change_case(
    text: &Text,
    starts_capital: bool,
    is_capital_after: &dyn Fn(char) -> bool,
    budget: &Budget,
) -> Result<Value> {
    let mut out = TextBuilder::new(budget);
    let mut is_capital = starts_capital;
    out.text.is_markup = text.is_markup;
    out.push_mapped(text, &mut |ch, out| {
        match std::mem::replace(&mut is_capital, is_capital_after(ch)) {
            true => out.extend(minnow_case::to_uppercase(ch)),
            false => out.extend(minnow_case::to_lowercase(ch)),
        };
    })?;
    out.finish()
}
