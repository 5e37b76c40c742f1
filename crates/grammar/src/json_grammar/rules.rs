//! A context-free grammar under construction. Writing it out drops whatever cannot derive any text, so that a
//! reply is never led into a part of a schema that no value fits.

use super::terminals::{Terminal, Terminals, quantifier};
use crate::schema::Counts;

pub type RuleId = usize;

#[derive(Clone)]
pub enum Symbol {
    Terminal(Terminal),
    Rule(RuleId),
    Repeat(RuleId, Counts),
    /// A JSON Schema of a range of numbers, whose digits llguidance works out.
    Number(String),
}

impl Symbol {
    /// The rule that must derive some text for this symbol to.
    fn needed_rule(&self) -> Option<RuleId> {
        match *self {
            Self::Rule(rule) | Self::Repeat(rule, Counts { min: 1.., .. }) => Some(rule),
            _ => None,
        }
    }
}

pub type Alternative = Vec<Symbol>;

#[derive(Default)]
pub struct Rules(pub Vec<Vec<Alternative>>);

impl Rules {
    pub fn add(&mut self, alternatives: Vec<Alternative>) -> RuleId {
        self.0.push(alternatives);
        self.0.len() - 1
    }

    /// Whether each rule can derive some text.
    pub fn productive(&self) -> Vec<bool> {
        // For each alternative: its rule, and how many of its symbols are not yet known to be productive.
        let mut waiting = Vec::new();
        let mut users = vec![Vec::new(); self.0.len()];
        let mut found = Vec::new();
        for (rule, alternatives) in self.0.iter().enumerate() {
            for alternative in alternatives {
                let needed = alternative.iter().filter_map(Symbol::needed_rule);
                needed.clone().for_each(|needed| users[needed].push(waiting.len()));
                let count = needed.count();
                waiting.push((rule, count));
                found.extend((count == 0).then_some(rule));
            }
        }
        let mut productive = vec![false; self.0.len()];
        while let Some(rule) = found.pop() {
            productive[rule] = true;
            for user in std::mem::take(&mut users[rule]) {
                let (rule, count) = &mut waiting[user];
                *count -= 1;
                found.extend((*count == 0).then_some(*rule));
            }
        }
        productive
    }

    /// An unproductive rule, then one that it needs, and so on to the cause.
    pub fn causes(&self, rule: RuleId, productive: &[bool]) -> impl Iterator<Item = RuleId> {
        let mut is_seen = productive.to_vec();
        std::iter::successors(Some(rule), move |&rule| {
            is_seen[rule] = true;
            self.0[rule].iter().flatten().filter_map(Symbol::needed_rule).find(|&needed| !is_seen[needed])
        })
    }

    pub fn name(rule: RuleId, namespace: usize) -> String {
        format!("j{namespace}_{rule}")
    }

    pub fn write(&self, productive: &[bool], terminals: &Terminals, namespace: usize, lark: &mut String) {
        let written = |symbol: &Symbol| match symbol {
            Symbol::Terminal(terminal) => terminals.name(*terminal, namespace),
            Symbol::Rule(rule) => Self::name(*rule, namespace),
            Symbol::Repeat(rule, counts) if !productive[*rule] || counts.max == Some(0) => String::new(),
            Symbol::Repeat(rule, counts) => Self::name(*rule, namespace) + &quantifier(*counts),
            Symbol::Number(schema) => format!("%json {schema}"),
        };
        let sequence = |alternative: &Alternative| {
            let text = alternative.iter().map(written).collect::<Vec<_>>().join(" ");
            if text.trim().is_empty() { "\"\"".into() } else { text }
        };
        for (rule, alternatives) in self.0.iter().enumerate().filter(|&(rule, _)| productive[rule]) {
            let is_productive = |symbols: &&Alternative| {
                symbols.iter().filter_map(Symbol::needed_rule).all(|rule| productive[rule])
            };
            let body: Vec<_> = alternatives.iter().filter(is_productive).map(sequence).collect();
            *lark += &format!("{}: {}\n", Self::name(rule, namespace), body.join(" | "));
        }
    }
}
