//! Jinja's filters of strings and numbers.

use minnow_engine::Result;

use super::{
    Budget, Shape, Value,
    arguments::Arguments,
    methods,
    operators::{calculate, whole},
    print, sequences,
    text::{Writer, is_space},
};

pub fn apply(value: &Value, name: &str, arguments: &Arguments, budget: &Budget) -> Result<Value> {
    let (text, mut out) = (|| value.to_text(budget), Writer::new(budget));
    match name {
        "tojson" => print::to_json(value, arguments, budget),
        "default" | "d" => {
            let [default, replaces_false] = arguments.bind(["default_value", "boolean"])?;
            let is_missing =
                matches!(value, Value::Undefined) || replaces_false.is_true() && !value.is_true();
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
        "escape" | "e" => out.escaped(&*text()?).and_then(|()| out.finish()),
        "trim" => methods::of_text(&text()?, "strip", arguments, budget),
        "upper" | "lower" | "capitalize" => methods::of_text(&text()?, name, arguments, budget),
        "title" => methods::recase(
            &*text()?,
            true,
            &|previous| is_space(previous) || "-({[<".contains(previous),
            budget,
        ),
        "replace" => {
            let [old, new, most] = arguments.bind(["old", "new", "count"])?;
            methods::replace(
                &*text()?,
                &old.to_text(budget)?,
                &*new.to_text(budget)?,
                most.int_or(-1)?,
                budget,
            )
        }
        "format" => {
            let values = Value::items(Shape::Tuple, arguments.positional.clone(), budget)?;
            calculate(&Value::Text(text()?), "%", &values, budget)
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
            _ => whole(value.int()?.checked_abs()),
        },
        "round" => round(value, arguments),
        _ => sequences::apply(value, name, arguments, budget),
    }
}

fn indent(value: &Value, arguments: &Arguments, budget: &Budget) -> Result<Value> {
    let [width, indents_first, indents_blank] = arguments.bind(["width", "first", "blank"])?;
    let indentation = print::indentation(width.given().unwrap_or(&Value::Int(4)), budget)?;
    // Jinja adds this, so that a last newline is kept.
    let text = calculate(value, "+", &Value::text("\n", false), budget)?.to_text(budget)?;
    let mut out = Writer::new(budget);
    for (index, line) in methods::lines(&text, false, budget)?.into_iter().enumerate() {
        if index > 0 {
            out.own("\n")?;
        }
        if if index == 0 { indents_first.is_true() } else { indents_blank.is_true() || !line.is_empty() } {
            out.whole(&indentation)?;
        }
        out.part(&text, line)?;
    }
    out.finish()
}

/// `None` if the value spells no number.
fn number(value: &Value, is_whole: bool, budget: &Budget) -> Result<Option<Value>> {
    let (int, float) = match value {
        Value::Undefined => return Err(value.is_not("a number")),
        Value::Text(text) => {
            budget.read(text).map(|()| (text.trim().parse().ok(), text.trim().parse().ok()))?
        }
        _ => (value.as_int(), value.as_float()),
    };
    Ok(match float {
        Some(float) if !is_whole => Some(Value::Float(float)),
        Some(float) if float.is_finite() => {
            Some(whole(int.or((float.abs() < i64::MAX as f64).then_some(float as i64)))?)
        }
        _ => None,
    })
}

fn round(value: &Value, arguments: &Arguments) -> Result<Value> {
    let [digits, method] = arguments.bind(["precision", "method"])?;
    let number = value.as_float().ok_or_else(|| value.is_not("a number"))?;
    let digits = digits.int_or(0)?.clamp(-300, 300);
    let scale = 10f64.powf(digits as f64);
    Ok(Value::Float(match method.given().map(Value::string).transpose()?.map(|method| &method[..]) {
        Some("ceil") => (number * scale).ceil() / scale,
        Some("floor") => (number * scale).floor() / scale,
        _ if digits >= 0 && value.as_int().is_some() => return value.int().map(Value::Int),
        // Printing rounds the exact value, as Python does, where scaling would round twice.
        _ if digits >= 0 => format!("{number:.0$}", digits as usize).parse().unwrap_or(number),
        _ => (number * scale).round_ties_even() / scale,
    }))
}
