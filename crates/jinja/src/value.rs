//! The Python values that a template can work with.

use std::{ops::Deref, rc::Rc};

use crate::{Budget, Error, Result, Text, fail, failure};

/// Bounds the recursion of printing, comparing and freeing. JSON is read to a depth of 128.
const MAX_DEPTH: u32 = 160;
/// The cost of one item of a collection: its size on a 64-bit target, so that every target has the same
/// limits.
pub const ITEM_COST: usize = 24;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Collection {
    List,
    Tuple,
    /// Stored flat, as `[key, value, key, value, …]`.
    Dict,
    /// The result of `keys()`, `values()` or `items()`. It has a length, but cannot be indexed.
    View,
    /// The result of a lazy filter such as `map`. It has no length, cannot be indexed, and is truthy even
    /// when empty.
    Generator,
}

#[derive(Clone)]
pub enum Value {
    Undefined,
    None,
    Bool(bool),
    Int(i64),
    Float(f64),
    Text(Rc<Text>),
    Items(Collection, Rc<Items>),
    /// An index into the renderer's namespaces. They are the only mutable values, so references can form no
    /// cycle.
    Namespace(usize),
    /// The `loop` variable: the items, and the index of the current one.
    Loop(Rc<Items>, usize),
    Macro {
        index: usize,
        scope: usize,
    },
    Function(&'static str),
    /// A bound method: its receiver and its name.
    Method(Rc<(Value, &'static str)>),
}

pub struct Items {
    values: Vec<Value>,
    depth: u32,
}

impl Deref for Items {
    type Target = [Value];

    fn deref(&self) -> &[Value] {
        &self.values
    }
}

impl Items {
    pub fn new(values: Vec<Value>, budget: &Budget) -> Result<Rc<Self>> {
        budget.spend(values.len() + 3, ITEM_COST)?;
        let depth = 1 + values.iter().map(Value::depth).max().unwrap_or(0);
        if depth > MAX_DEPTH {
            return fail(&["its values are nested too deeply"]);
        }
        Ok(Rc::new(Self { values, depth }))
    }

    /// A dict's keys and values.
    pub fn pairs(&self) -> &[[Value; 2]] {
        self.values.as_chunks().0
    }
}

impl Value {
    pub fn text(string: &str, is_input: bool) -> Self {
        Self::Text(Rc::new(Text::new(string, is_input)))
    }

    pub fn items(kind: Collection, values: Vec<Self>, budget: &Budget) -> Result<Self> {
        Ok(Self::Items(kind, Items::new(values, budget)?))
    }

    /// Builds a dict from `[key, value, …]`. A repeated key keeps its first position and takes its last
    /// value.
    pub(crate) fn dict(entries: &[Self], budget: &Budget) -> Result<Self> {
        let mut values: Vec<Self> = Vec::new();
        for [key, value] in entries.as_chunks().0 {
            match key.find_key(values.as_chunks().0, budget)? {
                Some(index) => values[2 * index + 1] = value.clone(),
                None => values.extend([key.clone(), value.clone()]),
            }
        }
        Self::items(Collection::Dict, values, budget)
    }

    /// The index of the pair that has this value as its key.
    pub(crate) fn find_key(&self, pairs: &[[Self; 2]], budget: &Budget) -> Result<Option<usize>> {
        if let Self::Items(Collection::List | Collection::Dict, _) = self {
            return Err(self.type_error("a key"));
        }
        for (index, [key, _]) in pairs.iter().enumerate() {
            if key.equals(self, budget)? {
                return Ok(Some(index));
            }
        }
        Ok(None)
    }

    fn depth(&self) -> u32 {
        match self {
            Self::Items(_, items) | Self::Loop(items, _) => items.depth,
            Self::Method(method) => method.0.depth() + 1,
            _ => 0,
        }
    }

    pub(crate) fn type_name(&self) -> &'static str {
        match self {
            Self::Undefined => "an undefined value",
            Self::None => "None",
            Self::Bool(_) | Self::Int(_) | Self::Float(_) => "a number",
            Self::Text(_) => "a string",
            Self::Items(Collection::Dict, _) => "a dict",
            Self::Items(Collection::List, _) => "a list",
            Self::Items(Collection::Tuple, _) => "a tuple",
            Self::Items(..) | Self::Loop(..) => "an iterator",
            Self::Namespace(_) => "a namespace",
            Self::Macro { .. } | Self::Function(_) | Self::Method(_) => "a function",
        }
    }

    /// The error for a value that is not of the `wanted` type.
    pub(crate) fn type_error(&self, wanted: &str) -> Error {
        failure(&[self.type_name(), " is not ", wanted])
    }

    pub(crate) fn is_truthy(&self) -> bool {
        match self {
            Self::Undefined | Self::None => false,
            Self::Text(text) => !text.is_empty(),
            Self::Items(kind, items) => *kind == Collection::Generator || !items.is_empty(),
            _ => self.as_float() != Some(0.0),
        }
    }

    pub(crate) fn as_int(&self) -> Option<i64> {
        match *self {
            Self::Bool(flag) => Some(flag.into()),
            Self::Int(int) => Some(int),
            _ => None,
        }
    }

    pub(crate) fn as_float(&self) -> Option<f64> {
        if let Self::Float(float) = *self { Some(float) } else { self.as_int().map(|int| int as f64) }
    }

    pub(crate) fn int(&self) -> Result<i64> {
        self.as_int().ok_or_else(|| self.type_error("a whole number"))
    }

    pub(crate) fn string(&self) -> Result<&Rc<Text>> {
        if let Self::Text(text) = self { Ok(text) } else { Err(self.type_error("a string")) }
    }

    pub(crate) fn length(&self, budget: &Budget) -> Result<usize> {
        Ok(match self {
            Self::Undefined => 0,
            Self::Text(text) => budget.scan(text).map(|()| text.chars().count())?,
            Self::Items(Collection::Dict, items) => items.pairs().len(),
            Self::Items(Collection::List | Collection::Tuple | Collection::View, items)
            | Self::Loop(items, _) => items.len(),
            _ => return fail(&[self.type_name(), " has no length"]),
        })
    }

    /// The items that a `for` loop over this value visits. The caller charges the budget for each visit.
    pub(crate) fn iterate(&self, budget: &Budget) -> Result<Rc<Items>> {
        let mut values = Vec::new();
        match self {
            Self::Undefined => {}
            Self::Text(text) => {
                for ch in text.split_inclusive(|_| true) {
                    values.push(text.substring(ch, budget)?);
                }
            }
            Self::Items(Collection::Dict, items) => values.extend(items.iter().step_by(2).cloned()),
            Self::Items(_, items) => return Ok(items.clone()),
            _ => return Err(self.type_error("iterable")),
        }
        Items::new(values, budget)
    }
}
