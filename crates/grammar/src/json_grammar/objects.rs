//! The grammar of an object: the properties that the schema names, in its order, and then any others.

use std::collections::HashSet;

use minnow_engine::Result;
use serde_json::Value;

use super::{
    Compiler,
    branch::{Branch, fitting},
    rules::{Alternative, RuleId, Symbol},
    terminals::Terminal,
};
use crate::{
    duplicates::Outline,
    pattern::Pattern,
    schema::{Counts, types},
};

/// With up to so many `patternProperties`, a key may match several. With more, it matches at most one.
const MAX_OVERLAPPING_PATTERNS: usize = 4;

/// Counting properties takes about a rule for each name and each count. Past this, only validation counts them.
const MAX_COUNTING_RULES: usize = 4096;

/// A property that the schema names.
struct Member {
    rule: RuleId,
    is_required: bool,
}

fn are_optional(members: &[Member]) -> bool {
    members.iter().all(|member| !member.is_required)
}

impl<'a> Compiler<'a> {
    /// `None` if a required property has a name that `propertyNames` forbids.
    pub(super) fn object(
        &mut self,
        branch: &Branch<'a>,
        outline: &mut Outline,
    ) -> Result<Option<Alternative>> {
        let name_terms = fitting(branch.property_names.iter().copied());
        let mut names = branch.names();
        // A name with terms of its own cannot be one of the others, which all have the same.
        let mut wanted: Vec<_> = branch.property_terms.iter().map(|&(name, _)| name).collect();
        let mut other_keys = Vec::new();
        for keys in self.normalizer.branches(&name_terms)? {
            match &keys.values {
                Some(values) => wanted.extend(values.iter().filter_map(|value| value.as_str())),
                None if keys.types & types::STRING != 0 => other_keys.extend(self.string_contents(&keys)?),
                None => {}
            }
        }
        let mut seen: HashSet<_> = names.iter().copied().collect();
        wanted.retain(|name| seen.insert(name) && branch.may_have(name, &mut self.normalizer.validator));
        names.extend(wanted);

        let required: HashSet<_> = branch.required.iter().collect();
        let mut members = Vec::new();
        for name in &names {
            let key = Value::from(*name);
            let is_required = required.contains(name);
            if self.normalizer.holds(&name_terms, &key) {
                let terms = branch.terms_of_name(name, &mut self.normalizer.validator);
                let value = self.value_rule(terms);
                let symbols = vec![self.literal(&key.to_string()), self.colon.clone(), Symbol::Rule(value)];
                members.push(Member { rule: self.rule(vec![symbols])?, is_required });
                outline.named.push((key.to_string(), value));
            } else if is_required {
                return Ok(None);
            }
        }
        let others = match self.terminals.or(other_keys) {
            Some(keys) => self.other_members(branch, keys, &names, outline)?,
            None => Vec::new(),
        };
        let inside = self.member_list(&members, others, branch.property_count)?;
        Ok(Some(vec![self.literal("{"), Symbol::Rule(inside), self.literal("}")]))
    }

    /// The ways to write a property whose key is in `keys`, and not in `names`.
    fn other_members(
        &mut self,
        branch: &Branch,
        keys: Terminal,
        names: &[&str],
        outline: &mut Outline,
    ) -> Result<Vec<Alternative>> {
        let mut sources = HashSet::new();
        let patterned = branch.properties.iter().flat_map(|all| &all.patterned);
        let patterns: Vec<_> = patterned
            .filter(|(pattern, _)| sources.insert(&pattern.source))
            .filter_map(|(pattern, _)| Some((&pattern.source, self.terminals.matching(pattern)?)))
            .collect();
        // Each set of patterns that a key can match has its own terms.
        let indices = 0..patterns.len();
        let subsets: Vec<Vec<_>> = match patterns.len() {
            count @ ..=MAX_OVERLAPPING_PATTERNS => (0..1 << count)
                .map(|bits| indices.clone().filter(|index| bits >> index & 1 == 1).collect())
                .collect(),
            _ => indices.clone().map(|index| vec![index]).chain([Vec::new()]).collect(),
        };
        let mut alternatives = Vec::new();
        for subset in subsets.into_iter().filter(|subset| !subset.is_empty() || branch.is_open()) {
            let matches =
                |pattern: &Pattern| subset.iter().any(|&index| *patterns[index].0 == pattern.source);
            let terms = branch.terms_of_property(None, matches);
            if self.normalizer.branches(&terms)?.is_empty() {
                continue;
            }
            let unmatched =
                indices.clone().filter(|index| !subset.contains(index)).map(|index| patterns[index].1);
            let banned: Vec<_> =
                self.terminals.one_of(names.iter().copied()).into_iter().chain(unmatched).collect();
            let mut limits: Vec<_> = subset.iter().map(|&index| patterns[index].1).collect();
            limits.extend(banned.into_iter().map(|terminal| self.terminals.not(terminal)));
            let Some(contents) = self.intersection(keys, limits)? else { continue };
            let value = self.value_rule(terms);
            let key = Symbol::Terminal(self.terminals.quoted(contents));
            alternatives.push(vec![key, self.colon.clone(), Symbol::Rule(value)]);
            outline.others.push(value);
        }
        Ok(alternatives)
    }

    /// The rule for all that stands between an object's braces.
    fn member_list(
        &mut self,
        members: &[Member],
        others: Vec<Alternative>,
        mut counts: Counts,
    ) -> Result<RuleId> {
        if counts.min <= members.iter().filter(|member| member.is_required).count() {
            counts.min = 0;
        }
        counts.max = counts.max.filter(|&max| !others.is_empty() || max < members.len());
        // Counts above this need not be told apart. There is always the difference that a comma makes.
        let mut top = counts.max.unwrap_or(counts.min).clamp(1, members.len().max(1));
        if top > 1 && top * members.len() > MAX_COUNTING_RULES {
            (counts, top) = (Counts::default(), 1);
        }
        let other = self.rule(others)?;
        let mut alternatives = Vec::new();
        if are_optional(members) {
            alternatives = self.list_tail(other, counts, 0)?;
        }
        for (list, written) in self.named_lists(members, top, counts.max.is_none())?.into_iter().zip(1..) {
            if counts.max.is_none_or(|max| written <= max) {
                let tail = self.list_tail(other, counts.after(written), written)?;
                alternatives.push([list, self.rule(tail)?].map(Symbol::Rule).into());
            }
        }
        self.rule(alternatives)
    }

    /// For each count from 1 to `top`, the rule for so many of `members`, with every required one among them.
    /// With `saturates`, the last is for any more too.
    ///
    /// Halving keeps the rules shallow. llguidance recurses through them, and a chain would overflow wasm's stack.
    fn named_lists(&mut self, members: &[Member], top: usize, saturates: bool) -> Result<Vec<RuleId>> {
        if members.len() <= 1 {
            return Ok(members.iter().map(|member| member.rule).collect());
        }
        let (left, right) = members.split_at(members.len() / 2);
        let (firsts, seconds) =
            (self.named_lists(left, top, saturates)?, self.named_lists(right, top, saturates)?);
        let mut by_count = vec![Vec::new(); members.len().min(top)];
        for (lists, other_half) in [(&firsts, right), (&seconds, left)] {
            for (alternatives, &list) in by_count.iter_mut().zip(lists).filter(|_| are_optional(other_half)) {
                alternatives.push(vec![Symbol::Rule(list)]);
            }
        }
        for (&first, first_count) in firsts.iter().zip(1..) {
            for (&second, count) in
                seconds.iter().zip(first_count + 1..).filter(|&(_, count)| saturates || count <= top)
            {
                by_count[top.min(count) - 1].push(vec![
                    Symbol::Rule(first),
                    self.comma.clone(),
                    Symbol::Rule(second),
                ]);
            }
        }
        by_count.into_iter().map(|alternatives| self.rule(alternatives)).collect()
    }
}
