//! Python's binary operators.

use std::cmp::Ordering;

use crate::{
    Budget, Collection, Error, Result, Value, fail, failure, formatting, text::TextBuilder, value::ITEM_COST,
};

pub const COMPARISONS: &[&str] = &["==", "!=", "<", "<=", ">", ">=", "in", "not in"];

fn mismatch(left: &Value, operator: &str, right: &Value) -> Error {
    failure(&["cannot apply ", operator, " to ", left.type_name(), " and ", right.type_name()])
}

/// The result of checked integer arithmetic, where `None` is an overflow.
pub fn checked_int(result: Option<i64>) -> Result<Value> {
    result.map(Value::Int).ok_or_else(|| failure(&["a whole number does not fit in 64 bits"]))
}

impl Value {
    pub(crate) fn equals(&self, other: &Self, budget: &Budget) -> Result<bool> {
        budget.spend(1, 4)?;
        Ok(match (self, other) {
            (Self::Undefined, Self::Undefined) | (Self::None, Self::None) => true,
            (Self::Namespace(left), Self::Namespace(right)) => left == right,
            (Self::Text(left), Self::Text(right)) => {
                left.len() == right.len() && budget.scan(left).map(|()| left[..] == right[..])?
            }
            (Self::Items(kind, left), Self::Items(other, right)) => {
                if kind != other || left.len() != right.len() {
                    return Ok(false);
                }
                for index in 0..if *kind == Collection::Dict { left.pairs().len() } else { left.len() } {
                    let counterparts = match kind {
                        Collection::Dict => left[2 * index]
                            .find_key(right.pairs(), budget)?
                            .map(|at| (2 * index + 1, 2 * at + 1)),
                        _ => Some((index, index)),
                    };
                    match counterparts {
                        Some((here, there)) if left[here].equals(&right[there], budget)? => {}
                        _ => return Ok(false),
                    }
                }
                true
            }
            _ => self.order_numbers(other) == Some(Some(Ordering::Equal)),
        })
    }

    fn order_numbers(&self, other: &Self) -> Option<Option<Ordering>> {
        match self.as_int().zip(other.as_int()) {
            Some((left, right)) => Some(Some(left.cmp(&right))),
            None => Some(self.as_float()?.partial_cmp(&other.as_float()?)),
        }
    }

    /// `None` where a number is NaN.
    pub(crate) fn order(&self, other: &Self, budget: &Budget) -> Result<Option<Ordering>> {
        budget.step()?;
        match (self, other) {
            (Self::Text(left), Self::Text(right)) => budget.scan(left).map(|()| Some(str::cmp(left, right))),
            (Self::Items(kind @ (Collection::List | Collection::Tuple), left), Self::Items(other, right))
                if kind == other =>
            {
                for (left, right) in left.iter().zip(right.iter()) {
                    if !left.equals(right, budget)? {
                        return left.order(right, budget);
                    }
                }
                Ok(Some(left.len().cmp(&right.len())))
            }
            _ => self.order_numbers(other).ok_or_else(|| mismatch(self, "<", other)),
        }
    }

    fn contains(&self, item: &Self, budget: &Budget) -> Result<bool> {
        match self {
            Self::Text(text) => {
                let part = item.string()?;
                budget.spend(text.len() + part.len(), 1).map(|()| text.contains(&part[..]))
            }
            Self::Items(Collection::Dict, items) => Ok(item.find_key(items.pairs(), budget)?.is_some()),
            _ => {
                for other in self.iterate(budget)?.iter() {
                    if other.equals(item, budget)? {
                        return Ok(true);
                    }
                }
                Ok(false)
            }
        }
    }
}

/// `operator` is one of [`COMPARISONS`].
pub fn compare(left: &Value, operator: &str, right: &Value, budget: &Budget) -> Result<bool> {
    Ok(match operator {
        "==" | "!=" => left.equals(right, budget)? == (operator == "=="),
        "in" | "not in" => right.contains(left, budget)? == (operator == "in"),
        _ => match left.order(right, budget)? {
            Some(Ordering::Less) => operator.starts_with('<'),
            Some(Ordering::Equal) => operator.ends_with('='),
            Some(Ordering::Greater) => operator.starts_with('>'),
            None => false,
        },
    })
}

/// Applies a binary operator other than a comparison, `and` or `or`.
pub fn binary_op(left: &Value, operator: &str, right: &Value, budget: &Budget) -> Result<Value> {
    let mut out = TextBuilder::new(budget);
    match (left, operator, right) {
        (Value::Text(left), "+", Value::Text(right)) if left.is_markup || right.is_markup => {
            out.push_escaped(left)?;
            out.push_escaped(right)?;
        }
        (_, "~", _) | (Value::Text(_), "+", Value::Text(_)) => {
            out.print(left)?;
            out.print(right)?;
        }
        (Value::Text(pattern), "%", _) => return formatting::percent(pattern, right, budget),
        (Value::Text(text), "*", count) | (count, "*", Value::Text(text)) => {
            // Charging a lower bound first rejects a huge count before any work.
            let count = usize::try_from(count.int()?.max(0)).unwrap_or(usize::MAX);
            budget.spend(count, text.len() + 1)?;
            (0..count).try_for_each(|_| out.push_text(text))?;
        }
        (
            Value::Items(kind @ (Collection::List | Collection::Tuple), left),
            "+",
            Value::Items(other, right),
        ) if kind == other => {
            return Value::items(*kind, [&left[..], &right[..]].concat(), budget);
        }
        (Value::Items(kind @ (Collection::List | Collection::Tuple), items), "*", count)
        | (count, "*", Value::Items(kind @ (Collection::List | Collection::Tuple), items)) => {
            let length =
                usize::try_from(count.int()?.max(0)).unwrap_or(usize::MAX).saturating_mul(items.len());
            budget.spend(length, ITEM_COST)?;
            return Value::items(*kind, items.iter().cycle().take(length).cloned().collect(), budget);
        }
        _ => return arithmetic(left, operator, right),
    }
    out.finish()
}

fn arithmetic(left: &Value, operator: &str, right: &Value) -> Result<Value> {
    let (a, b) = left.as_float().zip(right.as_float()).ok_or_else(|| mismatch(left, operator, right))?;
    if matches!(operator, "/" | "//" | "%") && b == 0.0 || operator == "**" && a == 0.0 && b < 0.0 {
        return fail(&["division by zero"]);
    }
    let is_integer = operator != "/" && (operator != "**" || b >= 0.0);
    if let Some((a, b)) = left.as_int().zip(right.as_int()).filter(|_| is_integer) {
        // Python rounds a quotient down, so a remainder has the sign of the divisor.
        let needs_floor_adjustment =
            a.checked_rem(b).is_some_and(|remainder| remainder != 0 && (remainder < 0) != (b < 0));
        return checked_int(match operator {
            "+" => a.checked_add(b),
            "-" => a.checked_sub(b),
            "*" => a.checked_mul(b),
            "//" => a.checked_div(b).map(|quotient| quotient - i64::from(needs_floor_adjustment)),
            "%" => a.checked_rem(b).map(|remainder| remainder + b * i64::from(needs_floor_adjustment)),
            _ => u32::try_from(b).ok().and_then(|power| a.checked_pow(power)),
        });
    }
    let remainder = match a % b {
        remainder if remainder != 0.0 && (remainder < 0.0) != (b < 0.0) => remainder + b,
        remainder => remainder.copysign(b),
    };
    Ok(Value::Float(match operator {
        "+" => a + b,
        "-" => a - b,
        "*" => a * b,
        "/" => a / b,
        "//" => ((a - remainder) / b).round(),
        "%" => remainder,
        _ => a.powf(b),
    }))
}
