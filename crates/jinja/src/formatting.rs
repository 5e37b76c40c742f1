//! Python's `%` formatting and `str.format`, without widths or precisions.

use crate::{Budget, Collection, Result, Text, Value, arguments::Arguments, fail, text::TextBuilder};

/// `pattern % values`
pub fn percent(pattern: &Text, values: &Value, budget: &Budget) -> Result<Value> {
    let values = if let Value::Items(Collection::Tuple, items) = values {
        &items[..]
    } else {
        std::slice::from_ref(values)
    };
    let mut out = TextBuilder::new(budget);
    let mut rest = &pattern[..];
    let mut values = values.iter();
    while let Some((before, after)) = rest.split_once('%') {
        out.push_slice(pattern, before)?;
        let directive = after.bytes().next();
        match (directive, if directive == Some(b'%') { None } else { values.next() }) {
            (Some(b'%'), _) => out.push_slice(pattern, &after[..1])?,
            (Some(b's'), Some(value)) => out.print(value)?,
            (Some(b'r'), Some(value)) => out.repr(value)?,
            (Some(b'd' | b'i'), Some(Value::Float(float))) => out.print(&Value::Int(*float as i64))?,
            (Some(b'd' | b'i'), Some(value)) => out.print(&Value::Int(value.int()?))?,
            _ => return fail(&["% takes only %s, %r and %d, each with a value"]),
        }
        rest = &after[1..];
    }
    if values.next().is_some() {
        return fail(&["% was given too many values"]);
    }
    out.push_slice(pattern, rest)?;
    out.finish()
}

/// `pattern.format(…)`
pub fn braces(pattern: &Text, arguments: &Arguments, budget: &Budget) -> Result<Value> {
    let mut out = TextBuilder::new(budget);
    let mut rest = &pattern[..];
    let mut unnamed = arguments.positional.iter();
    while let Some(at) = rest.find(['{', '}']) {
        let (brace, after) = rest[at..].split_at(1);
        if let Some(after) = after.strip_prefix(brace) {
            out.push_slice(pattern, &rest[..=at])?;
            rest = after;
            continue;
        }
        out.push_slice(pattern, &rest[..at])?;
        budget.spend(arguments.named.len(), Budget::STEP)?;
        let field = after.split_once('}').filter(|_| brace == "{").and_then(|(name, after)| {
            let value = match name.parse::<usize>() {
                _ if name.is_empty() => unnamed.next(),
                Ok(index) => arguments.positional.get(index),
                Err(_) => arguments.named.iter().find(|named| &named.0[..] == name).map(|named| &named.1),
            };
            Some((value?, after))
        });
        let Some((value, after)) = field else {
            return fail(&["format takes only {}, {0} and {name}, each with a value"]);
        };
        out.print(value)?;
        rest = after;
    }
    out.push_slice(pattern, rest)?;
    out.finish()
}
