//! The grammar of a range of numbers.

use std::ops::RangeInclusive;

use serde_json::{Value, json};

use super::{rules::Symbol, terminals::Terminals};
use crate::schema::{
    Bound,
    types::{self, Types},
    values::decimal,
};

const INTEGER: &str = "-?(?:0|[1-9][0-9]*)";

/// The grammar stays within the integers that a double holds exactly, if the range has any of them.
const MAX_SAFE_INTEGER: f64 = 9_007_199_254_740_991.0;

/// A bound nearer to zero is rounded into the range, since each of its decimals nests the regex one level.
const MIN_MAGNITUDE: f64 = 1e-20;

/// The automaton for multiples has a state for each remainder, so only validation enforces a longer step.
const MAX_STEP_DIGITS: f64 = 1_048_576.0;
const MAX_STEP_DECIMALS: i32 = 9;

#[derive(Clone, Copy, Default)]
pub struct NumberRange {
    lower: Option<Bound>,
    upper: Option<Bound>,
    /// One of the values of `multipleOf`.
    pub step: Option<f64>,
}

impl NumberRange {
    pub fn raise(&mut self, bound: Bound) {
        let is_tighter = |old: Bound| (bound.limit, bound.is_exclusive) > (old.limit, old.is_exclusive);
        if self.lower.is_none_or(is_tighter) {
            self.lower = Some(bound);
        }
    }

    pub fn cap(&mut self, bound: Bound) {
        let is_tighter = |old: Bound| (-bound.limit, bound.is_exclusive) > (-old.limit, old.is_exclusive);
        if self.upper.is_none_or(is_tighter) {
            self.upper = Some(bound);
        }
    }

    /// The least and greatest multiples of `step` in the range, in units of `step`.
    fn multiples(&self, step: f64) -> Option<(f64, f64)> {
        let least = |limit: f64, is_exclusive: bool| {
            let units = limit / step;
            // Dividing decimals in binary is not exact.
            let is_on_step = (units - units.round()).abs() < 1e-9;
            if is_on_step { units.round() + f64::from(u8::from(is_exclusive)) } else { units.ceil() }
        };
        let (lower, upper) = self.lower.zip(self.upper)?;
        Some((least(lower.limit, lower.is_exclusive), -least(-upper.limit, upper.is_exclusive)))
    }

    pub fn is_empty(&self, is_integer: bool) -> bool {
        let is_crossed = self.lower.zip(self.upper).is_some_and(|(lower, upper)| {
            lower.limit > upper.limit
                || (lower.limit == upper.limit && (lower.is_exclusive || upper.is_exclusive))
        });
        let mut steps = self.step.into_iter().chain(is_integer.then_some(1.0));
        is_crossed || steps.any(|step| self.multiples(step).is_some_and(|(least, greatest)| least > greatest))
    }

    /// Every integer in the range, if there are at most `limit` and no step.
    pub fn integers(&self, limit: usize) -> Option<RangeInclusive<i64>> {
        let (least, greatest) = self.multiples(1.0).filter(|_| self.step.is_none())?;
        (greatest - least < limit as f64).then_some(least as i64..=greatest as i64)
    }

    /// The ranges that remain without these numbers.
    pub fn without(mut self, mut excluded: Vec<f64>) -> Vec<Self> {
        excluded.sort_by(f64::total_cmp);
        let mut ranges = Vec::new();
        for bound in excluded.into_iter().map(|limit| Bound { limit, is_exclusive: true }) {
            let mut below = self;
            below.cap(bound);
            ranges.push(below);
            self.raise(bound);
        }
        ranges.push(self);
        ranges
    }

    /// The numbers of these types in the range, if there are any.
    pub fn symbol(mut self, types: Types, terminals: &mut Terminals) -> Option<Symbol> {
        let is_integer = types & types::FRACTION == 0;
        if types & types::NUMBER == 0 || self.is_empty(is_integer) {
            return None;
        }
        self.step = self.step.filter(|&step| {
            let (digits, exponent) = decimal(step);
            (digits as f64).max(step) <= MAX_STEP_DIGITS && exponent >= -MAX_STEP_DECIMALS
        });
        if let (None, None, None) = (self.lower, self.upper, self.step) {
            // A longer exponent could overflow a double.
            let decimals = match types & types::NUMBER {
                types::INTEGER => "",
                types::FRACTION => r"\.[0-9]{0,8}[1-9]",
                _ => r"(?:\.[0-9]+)?(?:[eE][+-]?[0-9]{1,2})?",
            };
            return Some(Symbol::Terminal(terminals.regex(&format!("{INTEGER}{decimals}"))));
        }
        let mut schema = json!({ "type": if is_integer { "integer" } else { "number" } });
        let sides = [
            (self.lower, -1.0, "minimum", "exclusiveMinimum"),
            (self.upper, 1.0, "maximum", "exclusiveMaximum"),
        ];
        let has_safe_integers = sides.iter().all(|(bound, outwards, ..)| {
            bound.is_none_or(|bound| outwards * bound.limit > -MAX_SAFE_INTEGER)
        });
        let max_reach = if has_safe_integers { MAX_SAFE_INTEGER } else { f64::INFINITY };
        for (bound, outwards, inclusive, exclusive) in sides {
            let Some(Bound { limit, is_exclusive }) = bound else { continue };
            let (reach, is_exclusive) = match outwards * limit {
                reach if reach == 0.0 || reach.abs() >= MIN_MAGNITUDE => (reach.min(max_reach), is_exclusive),
                0.0.. => (0.0, false),
                _ => (-MIN_MAGNITUDE, false),
            };
            // Adding zero turns -0 into 0.
            let limit = outwards * reach + 0.0;
            schema[if is_exclusive { exclusive } else { inclusive }] = Value::from(limit);
        }
        self.step.into_iter().for_each(|step| schema["multipleOf"] = step.into());
        schema["x-guidance"] = json!({ "whitespace_flexible": false });
        Some(Symbol::Number(schema.to_string()))
    }
}
