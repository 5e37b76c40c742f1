//! Validates a JSON value against a [`Schema`].

use std::collections::HashSet;

use minnow_engine::{Result, bail, ensure};
use serde_json::Value;

use super::{
    Keyword, NodeId, ROOT, Schema, location, pointer_step,
    values::{canonical, is_multiple, type_of},
};
use crate::pattern::Pattern;

/// Bounds on a validator's steps, and on its stack. Alternatives that refer to each other take exponential time.
const FUEL: usize = 20_000_000;
const MAX_DEPTH: usize = 512;

/// How much of an invalid value its error quotes.
const MAX_QUOTED_BYTES: usize = 200;

struct Violation<'v> {
    keyword: &'static str,
    value: &'v Value,
    /// The keys and indices that lead to `value`, innermost first.
    path: Vec<String>,
}

/// For a valid value: which of its items or properties some keyword has evaluated.
type Outcome<'v> = std::result::Result<Vec<bool>, Violation<'v>>;

/// A value's items or properties, each with its key if it has one.
fn children(value: &Value) -> impl Iterator<Item = (Option<&str>, &Value)> {
    let items = value.as_array().into_iter().flatten().map(|item| (None, item));
    items.chain(value.as_object().into_iter().flatten().map(|(key, value)| (Some(&key[..]), value)))
}

fn merge(evaluated: &mut [bool], more: Vec<bool>) {
    evaluated.iter_mut().zip(more).for_each(|(flag, more)| *flag |= more);
}

pub struct Validator<'a> {
    schema: &'a Schema,
    /// At zero the validator has given up, and its answers mean nothing.
    fuel: usize,
    depth: usize,
}

impl<'a> Validator<'a> {
    pub fn new(schema: &'a Schema) -> Self {
        Self { schema, fuel: FUEL, depth: 0 }
    }

    pub fn has_given_up(&self) -> bool {
        self.fuel == 0
    }

    /// Checks a value against the whole schema. The error calls it `name`.
    pub fn validate(mut self, value: &Value, name: &str) -> Result<()> {
        let outcome = self.check(ROOT, value);
        ensure!(!self.has_given_up(), Schema, "{name} cannot be checked, as its schema is too complex");
        let Err(Violation { keyword, value, path }) = outcome else { return Ok(()) };
        let location = location(path.iter().rev().map(|key| pointer_step(key)).collect());
        let mut quoted = value.to_string();
        if quoted.len() > MAX_QUOTED_BYTES {
            quoted.replace_range(quoted.floor_char_boundary(MAX_QUOTED_BYTES).., "…");
        }
        let problem =
            if keyword == "false" { "is not allowed".into() } else { format!("breaks \"{keyword}\"") };
        bail!(Schema, "{name} does not fit its schema{location}: {quoted} {problem}")
    }

    pub fn fits(&mut self, node: NodeId, value: &Value) -> bool {
        self.check(node, value).is_ok()
    }

    pub fn matches(&mut self, pattern: &Pattern, text: &str) -> bool {
        pattern.is_match(text, &mut self.fuel).unwrap_or_else(|| {
            self.fuel = 0;
            false
        })
    }

    fn check<'v>(&mut self, node: NodeId, value: &'v Value) -> Outcome<'v> {
        let mut evaluated = vec![false; children(value).count()];
        self.fuel = if self.depth < MAX_DEPTH { self.fuel.saturating_sub(1 + evaluated.len()) } else { 0 };
        if self.has_given_up() {
            return Ok(evaluated);
        }
        self.depth += 1;
        let outcome = self.schema.nodes[node].keywords.iter().try_for_each(|(name, keyword)| {
            let holds = self.apply(keyword, value, &mut evaluated)?;
            holds.then_some(()).ok_or(Violation { keyword: name, value, path: Vec::new() })
        });
        self.depth -= 1;
        outcome.map(|()| evaluated)
    }

    /// Whether a keyword holds. The error is from a subschema, and so says more.
    fn apply<'v>(
        &mut self,
        keyword: &Keyword,
        value: &'v Value,
        evaluated: &mut [bool],
    ) -> std::result::Result<bool, Violation<'v>> {
        let number = value.as_f64();
        Ok(match keyword {
            Keyword::Type(types) => types & type_of(value) != 0,
            Keyword::Enum { canonical: all, .. } => all.contains(&canonical(value)),
            Keyword::Minimum(bound) => number
                .is_none_or(|number| number > bound.limit || (number == bound.limit && !bound.is_exclusive)),
            Keyword::Maximum(bound) => number
                .is_none_or(|number| number < bound.limit || (number == bound.limit && !bound.is_exclusive)),
            Keyword::MultipleOf(step) => number.is_none_or(|number| is_multiple(number, *step)),
            Keyword::Size(of, counts) => {
                let size = value.as_str().map_or(evaluated.len(), |text| text.chars().count());
                *of != type_of(value) || counts.contains(size)
            }
            Keyword::Pattern(pattern) => value.as_str().is_none_or(|text| self.matches(pattern, text)),
            Keyword::UniqueItems => {
                let mut seen = HashSet::new();
                value.as_array().into_iter().flatten().all(|item| seen.insert(canonical(item)))
            }
            Keyword::Contains(node, counts) => value.as_array().is_none_or(|items| {
                let matching: Vec<_> = items.iter().map(|item| self.fits(*node, item)).collect();
                let count = matching.iter().filter(|&&fits| fits).count();
                merge(evaluated, matching);
                counts.contains(count)
            }),
            Keyword::Required(names) => {
                value.as_object().is_none_or(|fields| names.iter().all(|name| fields.contains_key(name)))
            }
            Keyword::PropertyNames(node) => {
                children(value).filter_map(|(key, _)| key).all(|key| self.fits(*node, &key.into()))
            }
            Keyword::Items(_)
            | Keyword::UnevaluatedItems(_)
            | Keyword::Properties(_)
            | Keyword::UnevaluatedProperties(_) => {
                self.check_children(keyword, value, evaluated)?;
                true
            }
            Keyword::AllOf(nodes) => {
                for &node in nodes {
                    merge(evaluated, self.check(node, value)?);
                }
                true
            }
            Keyword::AnyOf(nodes) | Keyword::OneOf(nodes) => {
                let fitting = nodes.iter().filter_map(|&node| self.check(node, value).ok());
                let count = fitting.map(|more| merge(evaluated, more)).count();
                count == 1 || (count > 1 && matches!(keyword, Keyword::AnyOf(_)))
            }
            Keyword::Not(node) => !self.fits(*node, value),
            Keyword::If { condition, then, otherwise } => {
                let holds = self.check(*condition, value).map(|more| merge(evaluated, more)).is_ok();
                if let Some(node) = if holds { then } else { otherwise } {
                    merge(evaluated, self.check(*node, value)?);
                }
                true
            }
        })
    }

    fn check_children<'v>(
        &mut self,
        keyword: &Keyword,
        value: &'v Value,
        evaluated: &mut [bool],
    ) -> std::result::Result<(), Violation<'v>> {
        for (index, (key, child)) in children(value).enumerate() {
            let nodes = match (keyword, key) {
                (Keyword::Items(items), None) => items.at(index).into_iter().collect(),
                (Keyword::Properties(properties), Some(key)) => {
                    properties.applicable(Some(key), |pattern| self.matches(pattern, key))
                }
                (Keyword::UnevaluatedItems(node), None) | (Keyword::UnevaluatedProperties(node), Some(_))
                    if !evaluated[index] =>
                {
                    vec![*node]
                }
                _ => continue,
            };
            for node in nodes {
                evaluated[index] = true;
                if let Err(mut violation) = self.check(node, child) {
                    violation.path.push(key.map_or_else(|| index.to_string(), String::from));
                    return Err(violation);
                }
            }
        }
        Ok(())
    }
}
