//! Jinja's filters for strings and numbers, as in `value | trim`.

use crate::{
    Budget, Collection, Result, Value,
    arguments::Arguments,
    float::parse_float,
    methods,
    operators::{binary_op, checked_int},
    print, sequence_filters,
    text::{TextBuilder, is_space},
};

pub fn apply(value: &Value, name: &str, arguments: &Arguments, budget: &Budget) -> Result<Value> {
    let text = || value.to_text(budget);
    let mut out = TextBuilder::new(budget);
    match name {
        "tojson" => print::to_json(value, arguments, budget),
        "default" | "d" => {
            let [default, replaces_false] = arguments.bind(["default_value", "boolean"])?;
            let is_missing =
                matches!(value, Value::Undefined) || replaces_false.is_truthy() && !value.is_truthy();
            Ok(match default {
                _ if !is_missing => value.clone(),
                Value::Undefined if arguments.positional.is_empty() => Value::text("", false),
                _ => default.clone(),
            })
        }
        "string" => text().map(Value::Text),
        "safe" => {
            out.print(value)?;
            out.text.is_markup = true;
            out.finish()
        }
        "escape" | "e" => out.push_escaped(&*text()?).and_then(|()| out.finish()),
        "trim" => methods::call_string_method(&text()?, "strip", arguments, budget),
        "upper" | "lower" | "capitalize" => methods::call_string_method(&text()?, name, arguments, budget),
        "title" => methods::change_case(
            &*text()?,
            true,
            &|previous| is_space(previous) || "-({[<".contains(previous),
            budget,
        ),
        "replace" => {
            let [old, new, max_count] = arguments.bind(["old", "new", "count"])?;
            methods::replace(
                &*text()?,
                &old.to_text(budget)?,
                &*new.to_text(budget)?,
                max_count.int_or(-1)?,
                budget,
            )
        }
        "format" => {
            let values = Value::items(Collection::Tuple, arguments.positional.clone(), budget)?;
            binary_op(&Value::Text(text()?), "%", &values, budget)
        }
        "indent" => indent(value, arguments, budget),
        "int" | "float" => {
            let [default] = arguments.bind(["default"])?;
            let zero = if name == "int" { Value::Int(0) } else { Value::Float(0.0) };
            let default = if let Value::Undefined = default { &zero } else { default };
            Ok(number(value, name == "int", budget)?.unwrap_or_else(|| default.clone()))
        }
        "abs" => match value {
            Value::Float(float) => Ok(Value::Float(float.abs())),
            _ => checked_int(value.int()?.checked_abs()),
        },
        "round" => round(value, arguments),
        _ => sequence_filters::apply(value, name, arguments, budget),
    }
}

fn indent(value: &Value, arguments: &Arguments, budget: &Budget) -> Result<Value> {
    let [width, indents_first, indents_blank] = arguments.bind(["width", "first", "blank"])?;
    let indentation = print::indentation(width.as_option().unwrap_or(&Value::Int(4)), budget)?;
    // Jinja appends a newline too, so that a trailing one survives the split.
    let text = binary_op(value, "+", &Value::text("\n", false), budget)?.to_text(budget)?;
    let mut out = TextBuilder::new(budget);
    for (index, line) in methods::lines(&text, false, budget)?.into_iter().enumerate() {
        if index > 0 {
            out.push_literal("\n")?;
        }
        if if index == 0 { indents_first.is_truthy() } else { indents_blank.is_truthy() || !line.is_empty() }
        {
            out.push_text(&indentation)?;
        }
        out.push_slice(&text, line)?;
    }
    out.finish()
}

/// The `int` and `float` filters. `None` if the value cannot be converted.
fn number(value: &Value, is_integer: bool, budget: &Budget) -> Result<Option<Value>> {
    let (int, float) = match value {
        Value::Undefined => return Err(value.type_error("a number")),
        Value::Text(text) => {
            budget.scan(text).map(|()| (text.trim().parse().ok(), parse_float(text.trim())))?
        }
        _ => (value.as_int(), value.as_float()),
    };
    Ok(match float {
        Some(float) if !is_integer => Some(Value::Float(float)),
        Some(float) if float.is_finite() => {
            Some(checked_int(int.or((float.abs() < i64::MAX as f64).then_some(float as i64)))?)
        }
        _ => None,
    })
}

fn round(value: &Value, arguments: &Arguments) -> Result<Value> {
    let [digits, method] = arguments.bind(["precision", "method"])?;
    let number = value.as_float().ok_or_else(|| value.type_error("a number"))?;
    let digits = digits.int_or(0)?.clamp(-300, 300);
    let scale = 10f64.powf(digits as f64);
    Ok(Value::Float(match method.as_option().map(Value::string).transpose()?.map(|method| &method[..]) {
        Some("ceil") => (number * scale).ceil() / scale,
        Some("floor") => (number * scale).floor() / scale,
        _ if digits >= 0 && value.as_int().is_some() => return value.int().map(Value::Int),
        // Printing rounds the exact value, as Python does, where scaling would round twice.
        _ if digits >= 0 => parse_float(&format!("{number:.0$}", digits as usize)).unwrap_or(number),
        _ => (number * scale).round_ties_even() / scale,
    }))
}
