//! Attributes, items and slices, as Jinja's sandbox reads them.

use std::rc::Rc;

use crate::{Budget, Collection, Result, Value, fail, methods, text::TextBuilder};

/// The sandbox hides the methods that would change a dict, even from a key of the same name.
const HIDDEN: [&str; 5] = ["clear", "pop", "popitem", "setdefault", "update"];

impl Value {
    /// `value.name` prefers an attribute, and `value[name]` an item. Each falls back on the other.
    pub(crate) fn get(&self, key: &Self, prefers_attribute: bool, budget: &Budget) -> Result<Self> {
        let name = if let Self::Text(name) = key { &name[..] } else { "" };
        if let Self::Undefined = self {
            return fail(&["cannot read ", &key.to_text(budget)?, " of an undefined value"]);
        }
        if prefers_attribute && let Some(attribute) = self.attribute(name) {
            return Ok(attribute);
        }
        Ok(self.item(key, budget)?.or_else(|| self.attribute(name)).unwrap_or(Self::Undefined))
    }

    fn attribute(&self, name: &str) -> Option<Self> {
        if let Some(name) = methods::names(self).split(' ').find(|known| *known == name && !name.is_empty()) {
            return Some(Self::Method(Rc::new((self.clone(), name))));
        }
        let Self::Loop(items, index) = self else {
            return (matches!(self, Self::Items(Collection::Dict, _)) && HIDDEN.contains(&name))
                .then_some(Self::Undefined);
        };
        let count = |count: usize| Self::Int(count as i64);
        Some(match name {
            "index" => count(index + 1),
            "index0" => count(*index),
            "revindex" => count(items.len() - index),
            "revindex0" => count(items.len() - index - 1),
            "length" => count(items.len()),
            "depth" => count(1),
            "depth0" => count(0),
            "first" => Self::Bool(*index == 0),
            "last" => Self::Bool(index + 1 == items.len()),
            "previtem" => items.get(index.checked_sub(1)?)?.clone(),
            "nextitem" => items.get(index + 1)?.clone(),
            _ => return None,
        })
    }

    fn item(&self, key: &Self, budget: &Budget) -> Result<Option<Self>> {
        let resolve_index = |length: usize| {
            let index = key.as_int()?;
            usize::try_from(if index < 0 { index + length as i64 } else { index }).ok()
        };
        Ok(match self {
            Self::Items(Collection::Dict, items)
                if !matches!(key, Self::Items(Collection::List | Collection::Dict, _)) =>
            {
                key.find_key(items.pairs(), budget)?.map(|index| items[2 * index + 1].clone())
            }
            Self::Items(Collection::List | Collection::Tuple, items) => {
                resolve_index(items.len()).and_then(|at| items.get(at)).cloned()
            }
            Self::Text(text) if key.as_int().is_some() => {
                let ch =
                    resolve_index(self.length(budget)?).and_then(|at| text.split_inclusive(|_| true).nth(at));
                ch.map(|ch| text.substring(ch, budget)).transpose()?
            }
            _ => None,
        })
    }

    /// `value[start:stop:step]`
    pub(crate) fn slice(&self, [start, stop, step]: &[Self; 3], budget: &Budget) -> Result<Self> {
        if !matches!(self, Self::Text(_) | Self::Items(Collection::List | Collection::Tuple, _)) {
            return fail(&["cannot slice ", self.type_name()]);
        }
        let bound = |value: &Self| if let Self::None = value { Ok(None) } else { value.int().map(Some) };
        let length = self.length(budget)? as i64;
        let step = bound(step)?.unwrap_or(1);
        if step == 0 {
            return fail(&["a slice cannot have a step of 0"]);
        }
        let (first, last) = if step > 0 { (0, length) } else { (length - 1, -1) };
        let clamp = |at: i64| (if at < 0 { at + length } else { at }).clamp(first.min(last), first.max(last));
        let start = bound(start)?.map_or(first, clamp);
        let stop = bound(stop)?.map_or(last, clamp);
        let indices = range_iter(start, stop, step).map(|at| at as usize);
        match self {
            Self::Text(text) => {
                budget.spend(text.len(), 8)?;
                let char_boundaries: Vec<_> =
                    text.char_indices().map(|(at, _)| at).chain([text.len()]).collect();
                let mut out = TextBuilder::new(budget);
                for at in indices {
                    out.push_slice(text, &text[char_boundaries[at]..char_boundaries[at + 1]])?;
                }
                out.finish()
            }
            Self::Items(kind, items) => {
                Self::items(*kind, indices.map(|at| items[at].clone()).collect(), budget)
            }
            _ => Ok(Self::Undefined),
        }
    }
}

/// Python's `range`, for a step that is not 0.
pub fn range_iter(start: i64, stop: i64, step: i64) -> impl Iterator<Item = i64> {
    std::iter::successors(Some(start), move |at| at.checked_add(step))
        .take_while(move |&at| if step > 0 { at < stop } else { at > stop })
}
