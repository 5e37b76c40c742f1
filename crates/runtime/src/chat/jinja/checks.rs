//! Jinja's tests, as in `value is string`.

use minnow_engine::Result;

use super::{
    Budget, Shape, Value, fail, methods,
    operators::{COMPARISONS, calculate, compare},
};

pub fn check(value: &Value, name: &str, arguments: &[Value], budget: &Budget) -> Result<bool> {
    let leaves =
        |divisor: &Value, rest| calculate(value, "%", divisor, budget)?.equals(&Value::Int(rest), budget);
    Ok(match (name, arguments) {
        ("defined", []) => !matches!(value, Value::Undefined),
        ("undefined", []) => matches!(value, Value::Undefined),
        ("none", []) => matches!(value, Value::None),
        ("true", []) => matches!(value, Value::Bool(true)),
        ("false", []) => matches!(value, Value::Bool(false)),
        ("boolean", []) => matches!(value, Value::Bool(_)),
        ("integer", []) => matches!(value, Value::Int(_)),
        ("float", []) => matches!(value, Value::Float(_)),
        ("number", []) => value.as_float().is_some(),
        ("string", []) => matches!(value, Value::Text(_)),
        ("mapping", []) => matches!(value, Value::Items(Shape::Dict, _)),
        ("iterable", []) => {
            matches!(value, Value::Undefined | Value::Text(_) | Value::Items(..) | Value::Loop(..))
        }
        ("sequence", []) => {
            matches!(
                value,
                Value::Undefined | Value::Text(_) | Value::Items(Shape::List | Shape::Tuple | Shape::Dict, _)
            )
        }
        ("callable", []) => {
            matches!(
                value,
                Value::Undefined
                    | Value::Loop(..)
                    | Value::Macro { .. }
                    | Value::Function(_)
                    | Value::Method(_)
            )
        }
        ("lower" | "upper", []) => {
            let text = value.to_text(budget)?;
            budget.read(&text).map(|()| methods::is_all(&text, name))?
        }
        ("even", []) => leaves(&Value::Int(2), 0)?,
        ("odd", []) => leaves(&Value::Int(2), 1)?,
        ("divisibleby", [divisor]) => leaves(divisor, 0)?,
        ("sameas", [other]) => {
            std::mem::discriminant(value) == std::mem::discriminant(other) && value.equals(other, budget)?
        }
        ("eq" | "equalto", [other]) => compare(value, "==", other, budget)?,
        ("ne", [other]) => compare(value, "!=", other, budget)?,
        ("lt" | "lessthan", [other]) => compare(value, "<", other, budget)?,
        ("le", [other]) => compare(value, "<=", other, budget)?,
        ("gt" | "greaterthan", [other]) => compare(value, ">", other, budget)?,
        ("ge", [other]) => compare(value, ">=", other, budget)?,
        (_, [other]) if COMPARISONS.contains(&name) => compare(value, name, other, budget)?,
        _ => return fail(&["there is no test ", name, " with these arguments"]),
    })
}
