//! Jinja's tests, as in `value is string`.

use crate::{
    Budget, Collection, Result, Value, fail, methods,
    operators::{COMPARISONS, binary_op, compare},
};

pub fn check(value: &Value, name: &str, arguments: &[Value], budget: &Budget) -> Result<bool> {
    let has_remainder = |divisor: &Value, remainder| {
        binary_op(value, "%", divisor, budget)?.equals(&Value::Int(remainder), budget)
    };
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
        ("mapping", []) => matches!(value, Value::Items(Collection::Dict, _)),
        ("iterable", []) => {
            matches!(value, Value::Undefined | Value::Text(_) | Value::Items(..) | Value::Loop(..))
        }
        ("sequence", []) => {
            matches!(
                value,
                Value::Undefined
                    | Value::Text(_)
                    | Value::Items(Collection::List | Collection::Tuple | Collection::Dict, _)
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
            budget.scan(&text).map(|()| methods::is_all(&text, name))?
        }
        ("even", []) => has_remainder(&Value::Int(2), 0)?,
        ("odd", []) => has_remainder(&Value::Int(2), 1)?,
        ("divisibleby", [divisor]) => has_remainder(divisor, 0)?,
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
