//! Expands subschemas into disjunctive normal form, which a grammar can follow branch by branch.
//!
//! `oneOf`, `if` and `not` all come down to "fits these and breaks those", and to break a subschema is to break
//! one of its keywords. The form can grow exponentially, so past a limit a keyword is left to validation.

use std::collections::{HashMap, VecDeque};

use minnow_engine::{Result, ensure};
use serde_json::Value;

use super::branch::{Branch, Term};
use crate::schema::{
    Bound, Counts, Keyword, NodeId, Schema, Validator,
    types::{self, Types},
    values::type_of,
};

/// The most steps for one schema, counting the rules of its grammar.
const FUEL: usize = 400_000;

/// The most branches that nested `anyOf` and `oneOf` may make, and that `if` and `not` may. The parser follows
/// all of them at once.
const MAX_UNION_BRANCHES: usize = 1024;
const MAX_CONDITION_BRANCHES: usize = 48;

/// The longest chain of `$ref` and `allOf` that describes one value.
const MAX_REFERENCE_DEPTH: usize = 128;
/// How far into required properties to look for a contradiction.
const MAX_LOOK_DEPTH: usize = 3;

pub struct Normalizer<'a> {
    schema: &'a Schema,
    pub validator: Validator<'a>,
    /// Whether to leave `if`, `not` and the exclusiveness of `oneOf` to validation.
    ignores_conditions: bool,
    pub fuel: usize,
    satisfiable: HashMap<Vec<Term>, bool>,
    look_depth: usize,
}

impl<'a> Normalizer<'a> {
    pub fn new(schema: &'a Schema, ignores_conditions: bool) -> Self {
        let validator = Validator::new(schema);
        Self { schema, validator, ignores_conditions, fuel: FUEL, satisfiable: HashMap::new(), look_depth: 0 }
    }

    pub fn spend(&mut self, steps: usize) -> Result<()> {
        self.fuel = self.fuel.saturating_sub(steps);
        ensure!(
            self.fuel > 0 && !self.validator.has_given_up(),
            Schema,
            "the schema is too complex to enforce"
        );
        Ok(())
    }

    pub fn holds(&mut self, terms: &[Term], value: &Value) -> bool {
        terms.iter().all(|&term| self.validator.fits(term.node(), value) == matches!(term, Term::Fits(_)))
    }

    /// The branches of the values for which all of `terms` hold.
    pub fn branches(&mut self, terms: &[Term]) -> Result<Vec<Branch<'a>>> {
        let mut unfinished = VecDeque::from([self.with(&Branch::any(), terms)?]);
        let mut finished = Vec::new();
        while let Some(mut branch) = unfinished.pop_front() {
            branch.drop_empty_types();
            if let Some(values) = &mut branch.values {
                // Validating each value settles every keyword at once.
                values.retain(|value| branch.types & type_of(value) != 0 && self.holds(terms, value));
                finished.extend((!values.is_empty()).then_some(branch));
                continue;
            }
            let (alternatives, limit) = if branch.types == 0 {
                continue;
            } else if let Some(keyword) = branch.disjunctions.pop_front() {
                let is_condition = matches!(keyword, Keyword::If { .. });
                let limit = if is_condition { MAX_CONDITION_BRANCHES } else { MAX_UNION_BRANCHES };
                (self.alternatives(&branch, keyword)?, limit)
            } else if let Some(node) = branch.negations.pop_front() {
                (self.violations(&branch, node)?, MAX_CONDITION_BRANCHES)
            } else {
                finished.push(branch);
                continue;
            };
            let others = unfinished.len() + finished.len();
            if others == 0 || alternatives.len() <= 1 || others + alternatives.len() <= limit {
                unfinished.extend(alternatives);
            } else {
                unfinished.push_front(branch);
            }
        }
        self.spend(1).map(|()| finished)
    }

    /// A copy of `branch` in which `terms` hold too.
    fn with(&mut self, branch: &Branch<'a>, terms: &[Term]) -> Result<Branch<'a>> {
        self.spend(branch.size() + terms.len() / 16)?;
        let mut branch = branch.clone();
        for &term in terms {
            match term {
                Term::Fits(node) => self.require(&mut branch, node, 0)?,
                Term::Breaks(_) if self.ignores_conditions => {}
                Term::Breaks(node) => branch.negations.push_back(node),
            }
        }
        Ok(branch)
    }

    fn require(&mut self, branch: &mut Branch<'a>, node: NodeId, depth: usize) -> Result<()> {
        self.spend(1)?;
        ensure!(
            depth < MAX_REFERENCE_DEPTH,
            Schema,
            "\"$ref\" in the schema{} leads back to itself, or through over {MAX_REFERENCE_DEPTH} others",
            self.schema.location(node)
        );
        for (_, keyword) in &self.schema.nodes[node].keywords {
            match keyword {
                Keyword::Type(types) => branch.types &= types,
                Keyword::Enum { values, .. } => {
                    if branch.values.as_ref().is_none_or(|others| values.len() < others.len()) {
                        branch.values = Some(values.iter().collect());
                    }
                }
                Keyword::Minimum(bound) => branch.numbers.raise(*bound),
                Keyword::Maximum(bound) => branch.numbers.cap(*bound),
                Keyword::MultipleOf(step) => {
                    branch.numbers.step = Some(branch.numbers.step.map_or(*step, |other| other.max(*step)))
                }
                Keyword::Size(of, counts) => branch.size_of(*of).intersect(*counts),
                Keyword::Pattern(pattern) => branch.patterns.push((pattern, true)),
                Keyword::Items(items) => branch.items.push(items),
                Keyword::UniqueItems => branch.has_unique_items = true,
                Keyword::UnevaluatedItems(node) => branch.unevaluated_items.push(*node),
                Keyword::Properties(properties) => branch.properties.push(properties),
                Keyword::Required(names) => branch.required.extend(names.iter().map(String::as_str)),
                Keyword::PropertyNames(node) => branch.property_names.push(*node),
                Keyword::UnevaluatedProperties(node) => branch.unevaluated_properties.push(*node),
                Keyword::AllOf(nodes) => {
                    nodes.iter().try_for_each(|&node| self.require(branch, node, depth + 1))?
                }
                Keyword::Not(_) | Keyword::If { .. } if self.ignores_conditions => {}
                Keyword::Not(node) => branch.negations.push_back(*node),
                Keyword::If { then: None, otherwise: None, .. } => {}
                Keyword::AnyOf(_) | Keyword::OneOf(_) | Keyword::If { .. } | Keyword::Contains(..) => {
                    branch.disjunctions.push_back(keyword)
                }
            }
        }
        Ok(())
    }

    /// The ways in which `branch` can satisfy a keyword that has alternatives.
    fn alternatives(&mut self, branch: &Branch<'a>, keyword: &Keyword) -> Result<Vec<Branch<'a>>> {
        let mut alternatives = Vec::new();
        match keyword {
            Keyword::AnyOf(nodes) | Keyword::OneOf(nodes) => {
                for (index, &node) in nodes.iter().enumerate() {
                    let mut chosen = self.with(branch, &[Term::Fits(node)])?;
                    if matches!(keyword, Keyword::OneOf(_))
                        && chosen.values.is_none()
                        && !self.ignores_conditions
                    {
                        self.spend(nodes.len() / 16)?;
                        chosen.negations.extend(nodes[..index].iter().chain(&nodes[index + 1..]));
                    }
                    alternatives.push(chosen);
                }
            }
            Keyword::If { condition, then, otherwise } => {
                for (test, consequence) in
                    [(Term::Fits(*condition), then), (Term::Breaks(*condition), otherwise)]
                {
                    let terms: Vec<_> = [test].into_iter().chain(consequence.map(Term::Fits)).collect();
                    alternatives.push(self.with(branch, &terms)?);
                }
            }
            // The items that count come first. If they could come at any time, a model might never write them.
            Keyword::Contains(node, counts) => {
                let first = branch.prefix_length();
                let has_room =
                    branch.item_count.max.is_none_or(|max| first.saturating_add(counts.min) <= max);
                let end = first.saturating_add(if has_room { counts.min } else { 0 });
                self.spend(end - first)?;
                alternatives.push(branch.narrowed(Types::MAX, |branch| {
                    branch
                        .item_count
                        .intersect(Counts { min: if end > first { end } else { counts.min }, max: None });
                    branch.item_terms.extend((first..end).map(|index| (index, Term::Fits(*node))));
                }));
            }
            _ => {}
        }
        self.viable(alternatives)
    }

    fn viable(&mut self, branches: Vec<Branch<'a>>) -> Result<Vec<Branch<'a>>> {
        let mut kept = Vec::new();
        for mut branch in branches {
            self.spend(branch.size())?;
            branch.drop_empty_types();
            if branch.types & types::OBJECT != 0 && !self.can_have_required(&branch)? {
                branch.types &= !types::OBJECT;
            }
            let types = branch.types;
            let is_of_type = |value: &&Value| types & type_of(value) != 0;
            if branch.values.as_ref().map_or(types != 0, |values| values.iter().any(is_of_type)) {
                kept.push(branch);
            }
        }
        Ok(kept)
    }

    /// False only if it is certain that no value fits one of the required properties.
    fn can_have_required(&mut self, branch: &Branch<'a>) -> Result<bool> {
        for name in &branch.required {
            let terms = branch.terms_of_name(name, &mut self.validator);
            let is_satisfiable = match self.satisfiable.get(&terms) {
                Some(&known) => known,
                None if self.look_depth == MAX_LOOK_DEPTH => true,
                None => {
                    self.look_depth += 1;
                    let branches = self.branches(&terms)?;
                    let is_satisfiable = !self.viable(branches)?.is_empty();
                    self.look_depth -= 1;
                    self.satisfiable.insert(terms, is_satisfiable);
                    is_satisfiable
                }
            };
            if !is_satisfiable {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// The ways in which `branch` can break a subschema.
    fn violations(&mut self, branch: &Branch<'a>, node: NodeId) -> Result<Vec<Branch<'a>>> {
        // Most alternatives of a `oneOf` already exclude each other, by a type, a tag or a required property.
        let mut both = self.with(branch, &[Term::Fits(node)])?;
        let added = &both.required[branch.required.len()..];
        if !added.iter().all(|name| branch.may_have(name, &mut self.validator)) {
            both.types &= !types::OBJECT;
        }
        if self.viable(vec![both])?.is_empty() {
            return Ok(vec![branch.clone()]);
        }
        let mut violations = Vec::new();
        for (_, keyword) in &self.schema.nodes[node].keywords {
            violations.extend(self.violations_of_keyword(branch, keyword)?);
        }
        self.viable(violations)
    }

    fn violations_of_keyword(
        &mut self,
        branch: &Branch<'a>,
        keyword: &'a Keyword,
    ) -> Result<Vec<Branch<'a>>> {
        let flipped = |bound: &Bound| Bound { is_exclusive: !bound.is_exclusive, ..*bound };
        let breaking = |nodes: &[NodeId]| nodes.iter().map(|&node| Term::Breaks(node)).collect::<Vec<_>>();
        let only = |types: Types| vec![branch.narrowed(types, |_| {})];
        Ok(match keyword {
            Keyword::Type(types) => only(!types),
            Keyword::Enum { values, .. } => {
                vec![branch.narrowed(Types::MAX, |it| it.excluded.extend(values))]
            }
            Keyword::Minimum(bound) => {
                vec![branch.narrowed(types::NUMBER, |it| it.numbers.cap(flipped(bound)))]
            }
            Keyword::Maximum(bound) => {
                vec![branch.narrowed(types::NUMBER, |it| it.numbers.raise(flipped(bound)))]
            }
            Keyword::Size(of, counts) => {
                let below = counts.min.checked_sub(1).map(|max| Counts { min: 0, max: Some(max) });
                let above = counts.max.map(|max| Counts { min: max.saturating_add(1), max: None });
                let outside = |counts| branch.narrowed(*of, |it| it.size_of(*of).intersect(counts));
                below.into_iter().chain(above).map(outside).collect()
            }
            Keyword::Pattern(pattern) => {
                vec![branch.narrowed(types::STRING, |it| it.patterns.push((pattern, false)))]
            }
            Keyword::Items(items) => {
                let breaking_at = |(index, &node): (usize, &NodeId)| {
                    branch.narrowed(types::ARRAY, |it| {
                        it.item_count.intersect(Counts { min: index + 1, max: None });
                        it.item_terms.push((index, Term::Breaks(node)));
                    })
                };
                items.prefix.iter().chain(&items.rest).enumerate().map(breaking_at).collect()
            }
            Keyword::Required(names) => {
                names.iter().map(|name| branch.narrowed(types::OBJECT, |it| it.forbid(name))).collect()
            }
            Keyword::Properties(properties) => {
                let mut names = branch.names();
                let listed = properties.listed.iter().flatten().map(String::as_str);
                let others: Vec<_> = listed.filter(|name| !names.contains(name)).collect();
                names.extend(others.into_iter().filter(|name| branch.may_have(name, &mut self.validator)));
                let mut violations = Vec::new();
                for name in names {
                    for node in
                        properties.applicable(Some(name), |pattern| self.validator.matches(pattern, name))
                    {
                        violations.push(branch.narrowed(types::OBJECT, |it| {
                            it.required.push(name);
                            it.property_terms.push((name, Term::Breaks(node)));
                        }));
                    }
                }
                violations
            }
            Keyword::AllOf(nodes) => {
                nodes.iter().map(|&node| self.with(branch, &[Term::Breaks(node)])).collect::<Result<_>>()?
            }
            Keyword::AnyOf(nodes) | Keyword::OneOf(nodes) => vec![self.with(branch, &breaking(nodes))?],
            Keyword::Not(node) => vec![self.with(branch, &[Term::Fits(*node)])?],
            Keyword::If { condition, then, otherwise } => {
                let cases = [(Term::Fits(*condition), then), (Term::Breaks(*condition), otherwise)];
                let broken =
                    cases.into_iter().filter_map(|(test, node)| Some([test, Term::Breaks((*node)?)]));
                broken.map(|terms| self.with(branch, &terms)).collect::<Result<_>>()?
            }
            // Only validation can tell whether a value breaks one of these.
            Keyword::MultipleOf(_) => only(types::NUMBER),
            Keyword::UniqueItems | Keyword::Contains(..) | Keyword::UnevaluatedItems(_) => only(types::ARRAY),
            Keyword::PropertyNames(_) | Keyword::UnevaluatedProperties(_) => only(types::OBJECT),
        })
    }
}
