//! One branch of a schema's disjunctive normal form: keywords that must all hold, with no alternatives left
//! among them. Subschemas for items and properties stay unexpanded, as lists of [`Term`]s.

use std::collections::{HashSet, VecDeque};

use serde_json::Value;

use super::numbers::NumberRange;
use crate::{
    pattern::Pattern,
    schema::{
        Counts, Items, Keyword, NEVER, NodeId, Properties, Validator,
        types::{self, Types},
    },
};

/// A subschema that a value must fit, or must not.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Term {
    Fits(NodeId),
    Breaks(NodeId),
}

impl Term {
    pub fn node(self) -> NodeId {
        let (Self::Fits(node) | Self::Breaks(node)) = self;
        node
    }
}

pub fn fitting(nodes: impl IntoIterator<Item = NodeId>) -> Vec<Term> {
    nodes.into_iter().map(Term::Fits).collect()
}

/// Each field constrains only values of the type that it is for.
#[derive(Clone, Default)]
pub struct Branch<'a> {
    pub types: Types,
    /// If present, these are all the values, and the other fields say nothing more.
    pub values: Option<Vec<&'a Value>>,
    pub excluded: Vec<&'a Value>,
    pub numbers: NumberRange,

    pub length: Counts,
    /// Each with whether it must match.
    pub patterns: Vec<(&'a Pattern, bool)>,

    pub item_count: Counts,
    pub items: Vec<&'a Items>,
    /// More terms, for the item at each of these indices.
    pub item_terms: Vec<(usize, Term)>,
    pub unevaluated_items: Vec<NodeId>,
    pub has_unique_items: bool,

    pub property_count: Counts,
    pub properties: Vec<&'a Properties>,
    /// More terms, for the property with each of these names.
    pub property_terms: Vec<(&'a str, Term)>,
    pub unevaluated_properties: Vec<NodeId>,
    pub required: Vec<&'a str>,
    pub property_names: Vec<NodeId>,

    /// What has yet to be expanded: keywords with alternatives, and then subschemas to break.
    pub disjunctions: VecDeque<&'a Keyword>,
    pub negations: VecDeque<NodeId>,
}

impl<'a> Branch<'a> {
    pub fn any() -> Self {
        Self { types: Types::MAX, ..Self::default() }
    }

    /// A copy that has only these types, after `change`.
    pub fn narrowed(&self, types: Types, change: impl FnOnce(&mut Self)) -> Self {
        let mut copy = self.clone();
        copy.types &= types;
        change(&mut copy);
        copy
    }

    /// Roughly the cost of copying the branch.
    pub fn size(&self) -> usize {
        let values = self.values.as_ref().map_or(0, Vec::len);
        1 + (values
            + self.excluded.len()
            + self.required.len()
            + self.negations.len()
            + self.disjunctions.len())
            / 16
    }

    pub fn size_of(&mut self, of: Types) -> &mut Counts {
        match of {
            types::STRING => &mut self.length,
            types::ARRAY => &mut self.item_count,
            _ => &mut self.property_count,
        }
    }

    /// Removes each type whose bounds contradict each other.
    pub fn drop_empty_types(&mut self) {
        for of in [types::STRING, types::ARRAY, types::OBJECT] {
            if self.size_of(of).is_empty() {
                self.types &= !of;
            }
        }
        if self.numbers.is_empty(self.types & types::FRACTION == 0) {
            self.types &= !types::NUMBER;
        }
    }

    pub fn forbid(&mut self, name: &'a str) {
        self.property_terms.push((name, Term::Fits(NEVER)));
    }

    /// The length after which all items have the same terms.
    pub fn prefix_length(&self) -> usize {
        let lengths = self.items.iter().map(|items| items.prefix.len());
        lengths.chain(self.item_terms.iter().map(|(index, _)| index + 1)).max().unwrap_or(0)
    }

    pub fn terms_of_item(&self, index: usize) -> Vec<Term> {
        let mut terms = fitting(self.items.iter().filter_map(|items| items.at(index)));
        terms.extend(self.item_terms.iter().filter(|(at, _)| *at == index).map(|&(_, term)| term));
        if terms.is_empty() { fitting(self.unevaluated_items.iter().copied()) } else { terms }
    }

    /// The terms of a property, as [`Properties::applicable`] describes it.
    pub fn terms_of_property(
        &self,
        name: Option<&str>,
        mut matches: impl FnMut(&Pattern) -> bool,
    ) -> Vec<Term> {
        let mut terms = fitting(self.properties.iter().flat_map(|all| all.applicable(name, &mut matches)));
        if terms.is_empty() {
            terms = fitting(self.unevaluated_properties.iter().copied());
        }
        terms.extend(
            self.property_terms.iter().filter(|(other, _)| Some(*other) == name).map(|&(_, term)| term),
        );
        terms
    }

    pub fn terms_of_name(&self, name: &str, validator: &mut Validator) -> Vec<Term> {
        self.terms_of_property(Some(name), |pattern| validator.matches(pattern, name))
    }

    /// The names that the schema gives, in its order.
    pub fn names(&self) -> Vec<&'a str> {
        let listed = self.properties.iter().flat_map(|all| all.listed.iter().flatten()).map(String::as_str);
        let mut seen = HashSet::new();
        listed.chain(self.required.iter().copied()).filter(|name| seen.insert(*name)).collect()
    }

    /// Whether a property may have a name that the schema does not give, nor match by a pattern.
    ///
    /// JSON Schema allows that by default, but a small model that may invent keys often never stops. So an
    /// object that lists `properties` has to allow others explicitly, or to need more than it lists.
    pub fn is_open(&self) -> bool {
        self.properties.iter().all(|all| all.listed.is_none())
            || self.properties.iter().any(|all| all.additional.is_some())
            || !self.unevaluated_properties.is_empty()
            || (self.property_count.min > 0 && self.property_count.min > self.names().len())
    }

    /// Whether the grammar could write a property with this name.
    pub fn may_have(&self, name: &str, validator: &mut Validator) -> bool {
        let is_known = |all: &&Properties| {
            all.named.contains_key(name)
                || all.patterned.iter().any(|(pattern, _)| validator.matches(pattern, name))
        };
        self.properties.iter().any(is_known) || self.required.contains(&name) || self.is_open()
    }
}
