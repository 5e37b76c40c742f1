//! Jinja's filters for lists and dicts, as in `values | map(…)`.

use std::cmp::Ordering;

use crate::{
    Budget, Collection, Result, Text, Value, arguments::Arguments, fail, filters, methods,
    operators::binary_op, predicates, text::TextBuilder,
};

pub fn apply(value: &Value, name: &str, arguments: &Arguments, budget: &Budget) -> Result<Value> {
    let items = || value.iterate(budget);
    let collect = |kind, values| Value::items(kind, values, budget);
    match name {
        "length" | "count" => Ok(Value::Int(value.length(budget)? as i64)),
        "list" => Ok(Value::Items(Collection::List, items()?)),
        "first" => Ok(items()?.first().cloned().unwrap_or(Value::Undefined)),
        "last" => {
            value.length(budget).and(items()).map(|items| items.last().cloned().unwrap_or(Value::Undefined))
        }
        "reverse" if matches!(value, Value::Text(_)) => {
            value.slice(&[Value::None, Value::None, Value::Int(-1)], budget)
        }
        "reverse" => collect(Collection::Generator, items()?.iter().rev().cloned().collect()),
        "items" if matches!(value, Value::Undefined) => collect(Collection::Generator, Vec::new()),
        "items" => collect(Collection::Generator, entries(value, budget)?),
        "join" => {
            let [separator, path] = arguments.bind(["d", "attribute"])?;
            join(
                &try_map(&items()?, &|item| look_up_path(item, path, budget))?,
                &*separator.to_text(budget)?,
                budget,
            )
        }
        "sum" => {
            let [path, start] = arguments.bind(["attribute", "start"])?;
            let start = start.as_option().cloned().unwrap_or(Value::Int(0));
            items()?
                .iter()
                .try_fold(start, |sum, item| binary_op(&sum, "+", &look_up_path(item, path, budget)?, budget))
        }
        "dictsort" => {
            let [case_sensitive, by, is_reversed] = arguments.bind(["case_sensitive", "by", "reverse"])?;
            let side = Value::Int((by.to_text(budget)?[..] == *"value").into());
            let key = |entry: &Value| sort_key(entry, &side, case_sensitive, budget);
            collect(
                Collection::List,
                sorted(&entries(value, budget)?, is_reversed.is_truthy(), &key, budget)?,
            )
        }
        "sort" => {
            let [is_reversed, case_sensitive, path] =
                arguments.bind(["reverse", "case_sensitive", "attribute"])?;
            let key = |item: &Value| sort_key(item, path, case_sensitive, budget);
            collect(Collection::List, sorted(&items()?, is_reversed.is_truthy(), &key, budget)?)
        }
        "min" | "max" | "unique" => {
            let [case_sensitive, path] = arguments.bind(["case_sensitive", "attribute"])?;
            let key = |item: &Value| sort_key(item, path, case_sensitive, budget);
            match name {
                "unique" => collect(Collection::Generator, unique(&items()?, &key, budget)?),
                _ => Ok(sorted(&items()?, name == "max", &key, budget)?
                    .first()
                    .cloned()
                    .unwrap_or(Value::Undefined)),
            }
        }
        // These treat any falsy value as an empty list.
        "map" | "select" | "reject" | "selectattr" | "rejectattr" if !value.is_truthy() => {
            collect(Collection::Generator, Vec::new())
        }
        "map" => collect(Collection::Generator, map(&items()?, arguments, budget)?),
        "select" | "reject" | "selectattr" | "rejectattr" => {
            collect(Collection::Generator, select(&items()?, name, &arguments.positional, budget)?)
        }
        _ => fail(&["there is no filter ", name]),
    }
}

type Mapping<'a> = &'a dyn Fn(&Value) -> Result<Value>;

fn try_map(items: &[Value], mapping: Mapping) -> Result<Vec<Value>> {
    items.iter().map(mapping).collect()
}

/// A dict's keys and values, as tuples.
pub fn entries(dict: &Value, budget: &Budget) -> Result<Vec<Value>> {
    let Value::Items(Collection::Dict, items) = dict else { return Err(dict.type_error("a dict")) };
    items.pairs().iter().map(|pair| Value::items(Collection::Tuple, pair.to_vec(), budget)).collect()
}

pub fn join(items: &[Value], separator: &Text, budget: &Budget) -> Result<Value> {
    let mut out = TextBuilder::new(budget);
    for (index, item) in items.iter().enumerate() {
        if index > 0 {
            out.push_text(separator)?;
        }
        out.print(item)?;
    }
    out.finish()
}

/// Looks up a path such as `function.name`, if one is given.
fn look_up_path(item: &Value, path: &Value, budget: &Budget) -> Result<Value> {
    budget.step()?;
    match path.as_option() {
        None => Ok(item.clone()),
        Some(Value::Text(path)) => path.split('.').try_fold(item.clone(), |item, part| {
            let key = part
                .parse::<u32>()
                .map_or_else(|_| path.substring(part, budget), |index| Ok(Value::Int(index.into())));
            budget.spend(1, Budget::STEP + part.len())?;
            item.get(&key?, false, budget)
        }),
        Some(key) => item.get(key, false, budget),
    }
}

fn sort_key(item: &Value, path: &Value, case_sensitive: &Value, budget: &Budget) -> Result<Value> {
    match look_up_path(item, path, budget)? {
        Value::Text(text) if !case_sensitive.is_truthy() => {
            methods::change_case(&text, false, &|_| false, budget)
        }
        key => Ok(key),
    }
}

/// A stable binary insertion sort, because a comparison can fail and the lists are short.
pub fn sorted(items: &[Value], is_reversed: bool, key: Mapping, budget: &Budget) -> Result<Vec<Value>> {
    let keys = try_map(items, key)?;
    let goes_before = Some(if is_reversed { Ordering::Greater } else { Ordering::Less });
    let mut order: Vec<usize> = Vec::new();
    for (index, key) in keys.iter().enumerate() {
        let mut low = 0;
        let mut high = index;
        while low < high {
            let middle = low.midpoint(high);
            match key.order(&keys[order[middle]], budget)? == goes_before {
                true => high = middle,
                false => low = middle + 1,
            }
        }
        budget.spend(index - low, 1)?;
        order.insert(low, index);
    }
    Ok(order.into_iter().map(|index| items[index].clone()).collect())
}

fn unique(items: &[Value], key: Mapping, budget: &Budget) -> Result<Vec<Value>> {
    let mut kept = Vec::new();
    for item in items {
        let key = key(item)?;
        if key.find_key(&kept, budget)?.is_none() {
            kept.push([key, item.clone()]);
        }
    }
    Ok(kept.into_iter().map(|[_, item]| item).collect())
}

fn map(items: &[Value], arguments: &Arguments, budget: &Budget) -> Result<Vec<Value>> {
    let [filter, rest @ ..] = &arguments.positional[..] else {
        let [path, default] = arguments.bind(["attribute", "default"])?;
        return try_map(items, &|item| match (look_up_path(item, path, budget)?, default.as_option()) {
            (Value::Undefined, Some(default)) => Ok(default.clone()),
            (found, _) => Ok(found),
        });
    };
    let filter = filter.string()?;
    let arguments = Arguments { positional: rest.to_vec(), named: arguments.named.clone() };
    // A map of maps would recurse once for each argument, and a string's characters never run out of items.
    if filter[..] == *"map" && !rest.is_empty() {
        return fail(&["a map within a map takes only an attribute"]);
    }
    budget.spend(items.len(), Budget::STEP * (1 + rest.len() + arguments.named.len()))?;
    try_map(items, &|item| filters::apply(item, filter, &arguments, budget))
}

fn select(items: &[Value], name: &str, arguments: &[Value], budget: &Budget) -> Result<Vec<Value>> {
    let (path, test) = match arguments {
        _ if !name.ends_with("attr") => (&Value::None, arguments),
        [path, test @ ..] => (path, test),
        [] => return fail(&[name, " needs an attribute"]),
    };
    let mut kept = Vec::new();
    for item in items {
        let subject = look_up_path(item, path, budget)?;
        let passes = match test {
            [] => subject.is_truthy(),
            [test, rest @ ..] => predicates::check(&subject, test.string()?, rest, budget)?,
        };
        if passes == name.starts_with("select") {
            kept.push(item.clone());
        }
    }
    Ok(kept)
}
