//! Compiles a JSON Schema to a Lark grammar of one-line JSON, with properties in the schema's order.
//!
//! Each rule is for a set of [`Term`]s. `normal_form.rs` expands the set into branches, each branch becomes an
//! alternative for each of its types, and its items and properties name further sets. A recursive schema comes
//! back to a set that already has a rule.

mod branch;
mod normal_form;
mod numbers;
mod objects;
mod rules;
mod terminals;

use std::collections::{HashMap, HashSet};

use minnow_engine::{Result, bail};
use serde_json::Value;

use self::{
    branch::{Branch, Term},
    normal_form::Normalizer,
    rules::{Alternative, RuleId, Rules, Symbol},
    terminals::{Terminal, Terminals},
};
use crate::{
    duplicates::{ArrayOutline, Outline},
    schema::{Counts, NodeId, ROOT, Schema, types},
};

/// A set of up to so many integers is tracked member by member.
const MAX_LISTED_INTEGERS: usize = 1024;

/// How many of derivre's units of work count as one step.
const COST_PER_STEP: u64 = 32;

struct Compiler<'a> {
    normalizer: Normalizer<'a>,
    terminals: Terminals,
    rules: Rules,
    value_rules: HashMap<Vec<Term>, RuleId>,
    unwritten: Vec<(RuleId, Vec<Term>)>,
    outlines: HashMap<RuleId, Outline>,
    /// With any more freedom of white space, a small model can emit padding for ever.
    comma: Symbol,
    colon: Symbol,
}

/// Adds to `lark` a rule with each name in `wanted`, for the values of its subschema. `namespace` differs between
/// the schemas of one grammar. Returns the outline of each rule, where rule 0 is the whole schema's.
pub fn compile(
    schema: &Schema,
    wanted: &[(&str, NodeId)],
    namespace: usize,
    lark: &mut String,
) -> Result<HashMap<RuleId, Outline>> {
    let nodes: Vec<_> = [ROOT].into_iter().chain(wanted.iter().map(|&(_, node)| node)).collect();
    let mut compiler = Compiler::new(schema, false);
    let roots = match compiler.write_rules(&nodes) {
        Err(_) if compiler.normalizer.fuel == 0 => {
            compiler = Compiler::new(schema, true);
            compiler.write_rules(&nodes)?
        }
        outcome => outcome?,
    };
    let Compiler { rules, terminals, value_rules, outlines, .. } = compiler;
    let productive = rules.productive();
    if let Some(&root) = roots.iter().find(|&&root| !productive[root]) {
        let nodes: HashMap<_, _> =
            value_rules.iter().filter_map(|(terms, rule)| Some((rule, terms.first()?.node()))).collect();
        let cause = rules.causes(root, &productive).filter_map(|rule| nodes.get(&rule)).last();
        bail!(Schema, "no value fits the schema{}", schema.location(cause.copied().unwrap_or(ROOT)));
    }
    terminals.write(namespace, lark);
    rules.write(&productive, &terminals, namespace, lark);
    for ((name, _), &rule) in wanted.iter().zip(&roots[1..]) {
        *lark += &format!("{name}: {}\n", Rules::name(rule, namespace));
    }
    Ok(outlines)
}

impl<'a> Compiler<'a> {
    fn new(schema: &'a Schema, ignores_conditions: bool) -> Self {
        let mut terminals = Terminals::default();
        Self {
            normalizer: Normalizer::new(schema, ignores_conditions),
            comma: Symbol::Terminal(terminals.regex(", ?")),
            colon: Symbol::Terminal(terminals.regex(": ?")),
            terminals,
            rules: Rules::default(),
            value_rules: HashMap::new(),
            unwritten: Vec::new(),
            outlines: HashMap::new(),
        }
    }

    /// Writes the rules for these subschemas, and all that they need.
    fn write_rules(&mut self, nodes: &[NodeId]) -> Result<Vec<RuleId>> {
        let roots = nodes.iter().map(|&node| self.value_rule(vec![Term::Fits(node)])).collect();
        while let Some((rule, terms)) = self.unwritten.pop() {
            self.write_value(rule, &terms)?;
        }
        Ok(roots)
    }

    /// The rule for the values for which `terms` hold. It is written later if it is new.
    fn value_rule(&mut self, mut terms: Vec<Term>) -> RuleId {
        let mut seen = HashSet::new();
        terms.retain(|&term| seen.insert(term));
        *self.value_rules.entry(terms).or_insert_with_key(|terms| {
            let rule = self.rules.add(Vec::new());
            self.unwritten.push((rule, terms.clone()));
            rule
        })
    }

    fn rule(&mut self, alternatives: Vec<Alternative>) -> Result<RuleId> {
        self.normalizer.spend(1 + alternatives.len()).map(|()| self.rules.add(alternatives))
    }

    fn literal(&mut self, text: &str) -> Symbol {
        Symbol::Terminal(self.terminals.literal(text))
    }

    fn write_value(&mut self, rule: RuleId, terms: &[Term]) -> Result<()> {
        let mut alternatives = Vec::new();
        let mut outline = Outline::default();
        // The scalars that are given one by one, as JSON. They make a single terminal, however many they are.
        let mut constants = Vec::new();
        let mut integers = Vec::new();
        let mut has_unlisted_values = false;
        for branch in self.normalizer.branches(terms)? {
            if let Some(values) = &branch.values {
                self.normalizer.spend(values.len() / 4)?;
                for value in values {
                    if value.is_array() || value.is_object() {
                        alternatives.push(self.constant(value));
                        has_unlisted_values = true;
                    } else {
                        constants.push(value.to_string());
                    }
                }
                continue;
            }
            for (of, value) in
                [(types::NULL, Value::Null), (types::TRUE, true.into()), (types::FALSE, false.into())]
            {
                constants.extend(
                    (branch.types & of != 0 && !branch.excluded.contains(&&value)).then(|| value.to_string()),
                );
            }
            for range in
                branch.numbers.without(branch.excluded.iter().filter_map(|value| value.as_f64()).collect())
            {
                let Some(symbol) = range.symbol(branch.types, &mut self.terminals) else { continue };
                alternatives.push(vec![symbol]);
                match range.integers(MAX_LISTED_INTEGERS).filter(|_| branch.types & types::FRACTION == 0) {
                    Some(all) => integers.push(all),
                    None => has_unlisted_values = true,
                }
            }
            if branch.types & types::STRING != 0
                && let Some(contents) = self.string_contents(&branch)?
            {
                alternatives.push(vec![Symbol::Terminal(self.terminals.quoted(contents))]);
            }
            if branch.types & types::ARRAY != 0 {
                alternatives.push(self.array(&branch, &mut outline)?);
            }
            if branch.types & types::OBJECT != 0 {
                alternatives.extend(self.object(&branch, &mut outline)?);
            }
            has_unlisted_values |= branch.types & (types::STRING | types::ARRAY | types::OBJECT) != 0;
        }
        let literals = constants.iter().map(|text| self.terminals.literal(text)).collect();
        alternatives.extend(self.terminals.or(literals).map(|terminal| vec![Symbol::Terminal(terminal)]));
        let integers = integers.into_iter().flatten().map(|integer| integer.to_string());
        outline.choices = (!has_unlisted_values).then(|| constants.into_iter().chain(integers).collect());
        self.normalizer.spend(alternatives.len() + outline.choices.as_ref().map_or(0, Vec::len) / 64)?;
        self.rules.0[rule] = alternatives;
        self.outlines.insert(rule, outline);
        Ok(())
    }

    /// The symbols that write exactly this value.
    fn constant(&mut self, value: &Value) -> Alternative {
        let (open, close, parts): (_, _, Vec<_>) = match value {
            Value::Array(items) => ("[", "]", items.iter().map(|item| self.constant(item)).collect()),
            Value::Object(fields) => {
                let member = |(key, value): (&String, _)| {
                    [self.constant(&key[..].into()), vec![self.colon.clone()], self.constant(value)].concat()
                };
                ("{", "}", fields.iter().map(member).collect())
            }
            scalar => return vec![self.literal(&scalar.to_string())],
        };
        [vec![self.literal(open)], parts.join(&self.comma), vec![self.literal(close)]].concat()
    }

    /// The intersection of `first` with as many of `others`, in order, as a mask can afford. `None` if it is
    /// empty.
    fn intersection(&mut self, first: Terminal, mut others: Vec<Terminal>) -> Result<Option<Terminal>> {
        loop {
            let all = self.terminals.and(first, others.clone());
            let is_empty = self.terminals.is_empty(all);
            self.normalizer.spend((std::mem::take(&mut self.terminals.cost) / COST_PER_STEP) as usize)?;
            match is_empty {
                Some(is_empty) => return Ok((!is_empty).then_some(all)),
                None if others.pop().is_some() => {}
                None => return Ok(Some(self.terminals.characters(Counts::default()))),
            }
        }
    }

    /// What may stand between the quotes of a string, if anything may.
    fn string_contents(&mut self, branch: &Branch) -> Result<Option<Terminal>> {
        let mut required = Vec::new();
        let mut banned =
            Vec::from_iter(self.terminals.one_of(branch.excluded.iter().filter_map(|value| value.as_str())));
        for &(pattern, must_match) in &branch.patterns {
            match (self.terminals.matching(pattern), must_match) {
                (None, true) => return Ok(None),
                (matching, true) => required.extend(matching),
                (matching, false) => banned.extend(matching),
            }
        }
        let of_length = self.terminals.characters(branch.length);
        if required.is_empty() && banned.is_empty() {
            return Ok(Some(of_length));
        }
        if required.is_empty() || branch.length.min > 0 || branch.length.max.is_some() {
            required.push(of_length);
        }
        required.extend(banned.into_iter().map(|terminal| self.terminals.not(terminal)));
        self.intersection(required.remove(0), required)
    }

    /// The ways to write so many more of `element`, in a list that has had `written` elements.
    fn list_tail(&mut self, element: RuleId, counts: Counts, written: usize) -> Result<Vec<Alternative>> {
        let mut alternatives = Vec::from_iter((counts.min == 0).then(Vec::new));
        if counts.max != Some(0) {
            let later = self.rule(vec![vec![self.comma.clone(), Symbol::Rule(element)]])?;
            let first = if written == 0 { element } else { later };
            alternatives.push(vec![Symbol::Rule(first), Symbol::Repeat(later, counts.after(1))]);
        }
        Ok(alternatives)
    }

    fn array(&mut self, branch: &Branch, outline: &mut Outline) -> Result<Alternative> {
        let counts = branch.item_count;
        let length = branch.prefix_length().min(counts.max.unwrap_or(usize::MAX));
        let items: Vec<_> = (0..=length).map(|index| self.value_rule(branch.terms_of_item(index))).collect();
        let tail = self.list_tail(items[length], counts.after(length), length)?;
        let mut rest = self.rule(tail)?;
        for index in (0..length).rev() {
            let comma = (index > 0).then(|| self.comma.clone());
            let more = comma.into_iter().chain([items[index], rest].map(Symbol::Rule)).collect();
            rest = self.rule([more].into_iter().chain((index >= counts.min).then(Vec::new)).collect())?;
        }
        outline.arrays.push(ArrayOutline { items, is_set: branch.has_unique_items });
        Ok(vec![self.literal("["), Symbol::Rule(rest), self.literal("]")])
    }
}
