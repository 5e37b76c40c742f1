//! Python's values, as far as a template can reach them.

use std::{ops::Deref, rc::Rc};

use minnow_engine::{Error, Result};

use super::{Budget, Text, fail, failure};

/// Bounds the recursion of printing, comparing and freeing. JSON is read to a depth of 128.
const MAX_DEPTH: u32 = 160;
/// The price of an item: its size on a 64-bit target, so that every target has the same limits.
pub const ITEM: usize = 24;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Shape {
    List,
    Tuple,
    /// Keys and values take turns.
    Dict,
    /// What `keys()` and its kin give. It has a length and no index.
    View,
    /// What `map` and its kin give. It has neither, and is true even when empty.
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
    Items(Shape, Rc<Items>),
    /// The renderer owns namespaces, the only values that change, so references form no cycle.
    Namespace(usize),
    /// `loop`: the items, and which one it is at.
    Loop(Rc<Items>, usize),
    Macro {
        index: usize,
        scope: usize,
    },
    Function(&'static str),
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
        budget.spend(values.len() + 3, ITEM)?;
        let depth = 1 + values.iter().map(Value::depth).max().unwrap_or(0);
        if depth > MAX_DEPTH {
            return fail(&["its values are nested too deeply"]);
        }
        Ok(Rc::new(Self { values, depth }))
    }

    /// Of a dict.
    pub fn pairs(&self) -> &[[Value; 2]] {
        self.values.as_chunks().0
    }
}

impl Value {
    pub fn text(string: &str, is_foreign: bool) -> Self {
        Self::Text(Rc::new(Text::new(string, is_foreign)))
    }

    pub fn items(shape: Shape, values: Vec<Self>, budget: &Budget) -> Result<Self> {
        Ok(Self::Items(shape, Items::new(values, budget)?))
    }

    /// From keys and values in turn. A key that comes again keeps its place and takes the later value.
    pub(super) fn dict(entries: &[Self], budget: &Budget) -> Result<Self> {
        let mut values: Vec<Self> = Vec::new();
        for [key, value] in entries.as_chunks().0 {
            match key.key_among(values.as_chunks().0, budget)? {
                Some(index) => values[2 * index + 1] = value.clone(),
                None => values.extend([key.clone(), value.clone()]),
            }
        }
        Self::items(Shape::Dict, values, budget)
    }

    pub(super) fn key_among(&self, pairs: &[[Self; 2]], budget: &Budget) -> Result<Option<usize>> {
        if let Self::Items(Shape::List | Shape::Dict, _) = self {
            return Err(self.is_not("a key"));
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

    pub(super) fn kind(&self) -> &'static str {
        match self {
            Self::Undefined => "an undefined value",
            Self::None => "None",
            Self::Bool(_) | Self::Int(_) | Self::Float(_) => "a number",
            Self::Text(_) => "a string",
            Self::Items(Shape::Dict, _) => "a dict",
            Self::Items(Shape::List, _) => "a list",
            Self::Items(Shape::Tuple, _) => "a tuple",
            Self::Items(..) | Self::Loop(..) => "an iterator",
            Self::Namespace(_) => "a namespace",
            Self::Macro { .. } | Self::Function(_) | Self::Method(_) => "a function",
        }
    }

    pub(super) fn is_not(&self, wanted: &str) -> Error {
        failure(&[self.kind(), " is not ", wanted])
    }

    pub(super) fn is_true(&self) -> bool {
        match self {
            Self::Undefined | Self::None => false,
            Self::Text(text) => !text.is_empty(),
            Self::Items(shape, items) => *shape == Shape::Generator || !items.is_empty(),
            _ => self.as_float() != Some(0.0),
        }
    }

    pub(super) fn as_int(&self) -> Option<i64> {
        match *self {
            Self::Bool(flag) => Some(flag.into()),
            Self::Int(int) => Some(int),
            _ => None,
        }
    }

    pub(super) fn as_float(&self) -> Option<f64> {
        if let Self::Float(float) = *self { Some(float) } else { self.as_int().map(|int| int as f64) }
    }

    pub(super) fn int(&self) -> Result<i64> {
        self.as_int().ok_or_else(|| self.is_not("a whole number"))
    }

    pub(super) fn string(&self) -> Result<&Rc<Text>> {
        if let Self::Text(text) = self { Ok(text) } else { Err(self.is_not("a string")) }
    }

    pub(super) fn length(&self, budget: &Budget) -> Result<usize> {
        Ok(match self {
            Self::Undefined => 0,
            Self::Text(text) => budget.read(text).map(|()| text.chars().count())?,
            Self::Items(Shape::Dict, items) => items.pairs().len(),
            Self::Items(Shape::List | Shape::Tuple | Shape::View, items) | Self::Loop(items, _) => {
                items.len()
            }
            _ => return fail(&[self.kind(), " has no length"]),
        })
    }

    /// What a loop over it visits. The caller pays for each visit.
    pub(super) fn iterate(&self, budget: &Budget) -> Result<Rc<Items>> {
        let mut values = Vec::new();
        match self {
            Self::Undefined => {}
            Self::Text(text) => {
                for letter in text.split_inclusive(|_| true) {
                    values.push(text.part(letter, budget)?);
                }
            }
            Self::Items(Shape::Dict, items) => values.extend(items.iter().step_by(2).cloned()),
            Self::Items(_, items) => return Ok(items.clone()),
            _ => return Err(self.is_not("iterable")),
        }
        Items::new(values, budget)
    }
}
