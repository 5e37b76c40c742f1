//! JSON Schema's view of JSON values: their types, their equality and their arithmetic.

use serde_json::Value;

use super::types::{self, Types};

pub fn type_of(value: &Value) -> Types {
    match value {
        Value::Null => types::NULL,
        Value::Bool(true) => types::TRUE,
        Value::Bool(false) => types::FALSE,
        Value::Number(number) if number.as_f64().is_some_and(|number| number.fract() == 0.0) => {
            types::INTEGER
        }
        Value::Number(_) => types::FRACTION,
        Value::String(_) => types::STRING,
        Value::Array(_) => types::ARRAY,
        Value::Object(_) => types::OBJECT,
    }
}

/// A text that is the same for two values exactly if they are equal: `1.0` is `1`, and keys have no order.
pub fn canonical(value: &Value) -> String {
    match value {
        // Adding zero turns -0 into 0.
        Value::Number(number) if number.is_f64() => (number.as_f64().unwrap_or_default() + 0.0).to_string(),
        Value::Array(items) => format!("[{}]", items.iter().map(canonical).collect::<Vec<_>>().join(",")),
        Value::Object(fields) => {
            let mut members: Vec<_> =
                fields.iter().map(|(key, value)| format!("{key:?}:{}", canonical(value))).collect();
            members.sort_unstable();
            format!("{{{}}}", members.join(","))
        }
        other => other.to_string(),
    }
}

/// The magnitude of a finite number, as digits times a power of ten.
pub fn decimal(number: f64) -> (u128, i32) {
    let text = format!("{:e}", number.abs());
    let (mantissa, exponent) = text.split_once('e').unwrap_or_default();
    let decimals = mantissa.len().saturating_sub(2) as i32;
    (mantissa.replace('.', "").parse().unwrap_or(0), exponent.parse().unwrap_or(0) - decimals)
}

/// In decimal, since 0.3 / 0.1 is not 3 in binary. `step` is positive.
pub fn is_multiple(number: f64, step: f64) -> bool {
    let [(dividend, exponent), (divisor, step_exponent)] = [number, step].map(decimal);
    match u32::try_from(step_exponent - exponent) {
        Ok(shift) => match 10u128.checked_pow(shift).and_then(|scale| scale.checked_mul(divisor)) {
            Some(divisor) => dividend % divisor == 0,
            None => dividend == 0,
        },
        Err(_) => (step_exponent..exponent).fold(dividend, |rest, _| rest * 10 % divisor) == 0,
    }
}
