//! A parsed JSON Schema, of any draft from 4 to 2020-12, with its references resolved. The validator and the
//! grammar both read this form, so they agree on what each keyword means.

mod formats;
mod parser;
mod references;
mod validator;
pub mod values;

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use serde_json::Value;

pub use self::validator::Validator;
use crate::pattern::Pattern;

/// The index of a subschema.
pub type NodeId = usize;

/// The schema `false`.
pub const NEVER: NodeId = 0;
pub const ROOT: NodeId = 1;

/// A set of JSON's types, as bits. Booleans and numbers are split so that every set has a complement.
pub mod types {
    pub type Types = u8;
    pub const NULL: Types = 1;
    pub const TRUE: Types = 1 << 1;
    pub const FALSE: Types = 1 << 2;
    pub const INTEGER: Types = 1 << 3;
    /// A number that is not an integer.
    pub const FRACTION: Types = 1 << 4;
    pub const STRING: Types = 1 << 5;
    pub const ARRAY: Types = 1 << 6;
    pub const OBJECT: Types = 1 << 7;
    pub const NUMBER: Types = INTEGER | FRACTION;
}

#[derive(Clone, Copy, Debug)]
pub struct Bound {
    pub limit: f64,
    pub is_exclusive: bool,
}

/// A range of counts, with both ends included.
#[derive(Clone, Copy, Debug, Default)]
pub struct Counts {
    pub min: usize,
    pub max: Option<usize>,
}

impl Counts {
    pub fn contains(self, count: usize) -> bool {
        count >= self.min && self.max.is_none_or(|max| count <= max)
    }

    pub fn is_empty(self) -> bool {
        !self.contains(self.min)
    }

    pub fn intersect(&mut self, other: Self) {
        self.min = self.min.max(other.min);
        self.max = self.max.into_iter().chain(other.max).min();
    }

    /// What remains to be counted after `count`.
    pub fn after(self, count: usize) -> Self {
        Self { min: self.min.saturating_sub(count), max: self.max.map(|max| max.saturating_sub(count)) }
    }
}

/// `prefixItems` and `items`.
pub struct Items {
    pub prefix: Vec<NodeId>,
    pub rest: Option<NodeId>,
}

impl Items {
    pub fn at(&self, index: usize) -> Option<NodeId> {
        self.prefix.get(index).copied().or(self.rest)
    }
}

/// `properties`, `patternProperties` and `additionalProperties`.
#[derive(Default)]
pub struct Properties {
    /// The keys of `properties` in order, if the schema has that keyword.
    pub listed: Option<Vec<String>>,
    pub named: HashMap<String, NodeId>,
    pub patterned: Vec<(Arc<Pattern>, NodeId)>,
    pub additional: Option<NodeId>,
}

impl Properties {
    /// The subschemas that a property must fit. It has this `name`, if any is listed, and `matches` says which
    /// patterns it matches.
    pub fn applicable(&self, name: Option<&str>, mut matches: impl FnMut(&Pattern) -> bool) -> Vec<NodeId> {
        let patterned = self.patterned.iter().filter(|(pattern, _)| matches(pattern)).map(|&(_, node)| node);
        let named = name.and_then(|name| self.named.get(name).copied());
        let nodes: Vec<_> = named.into_iter().chain(patterned).collect();
        if nodes.is_empty() { self.additional.into_iter().collect() } else { nodes }
    }
}

/// One assertion or applicator. Keywords that only have meaning together are one variant.
pub enum Keyword {
    Type(types::Types),
    /// Also `const`. `canonical` has each value's [`values::canonical`] text.
    Enum {
        values: Vec<Value>,
        canonical: HashSet<String>,
    },
    Minimum(Bound),
    Maximum(Bound),
    MultipleOf(f64),
    /// How many characters, items or properties a value of this type has.
    Size(types::Types, Counts),
    /// Also a known `format`.
    Pattern(Arc<Pattern>),
    Items(Items),
    UniqueItems,
    Contains(NodeId, Counts),
    UnevaluatedItems(NodeId),
    Properties(Properties),
    Required(Vec<String>),
    PropertyNames(NodeId),
    UnevaluatedProperties(NodeId),
    /// Also `$ref`.
    AllOf(Vec<NodeId>),
    AnyOf(Vec<NodeId>),
    OneOf(Vec<NodeId>),
    Not(NodeId),
    /// Also each entry of `dependentRequired`, `dependentSchemas` and `dependencies`.
    If {
        condition: NodeId,
        then: Option<NodeId>,
        otherwise: Option<NodeId>,
    },
}

#[derive(Default)]
pub struct Node {
    /// Each with the name that the schema gave it.
    pub keywords: Vec<(&'static str, Keyword)>,
    parent: Option<NodeId>,
    /// The JSON Pointer from the parent.
    step: String,
}

pub struct Schema {
    pub nodes: Vec<Node>,
}

impl Schema {
    /// " at " and the JSON Pointer of a subschema, for an error message. Empty for the root.
    pub fn location(&self, node: NodeId) -> String {
        let ancestors = std::iter::successors(Some(node), |&node| self.nodes[node].parent);
        let steps: Vec<_> = ancestors.map(|node| &self.nodes[node].step[..]).collect();
        location(steps.into_iter().rev().collect())
    }
}

fn location(pointer: String) -> String {
    if pointer.is_empty() { pointer } else { format!(" at {pointer}") }
}

/// One step of a JSON Pointer.
fn pointer_step(key: &str) -> String {
    format!("/{}", key.replace('~', "~0").replace('/', "~1"))
}
