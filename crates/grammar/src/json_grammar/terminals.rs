//! The terminals of a JSON grammar: regular languages, with intersection and complement.
//!
//! A string's contents are matched as JSON writes them, with one spelling for each character. So an operation on
//! the spellings is the same operation on the strings.

use std::collections::HashMap;

use llguidance::derivre::{ExprRef, RegexAst, RegexBuilder};
use regex_syntax::hir::{ClassUnicode, ClassUnicodeRange};
use serde_json::Value;

use crate::{
    pattern::{Pattern, Regex},
    schema::Counts,
};

/// Any one character of a string.
const CHARACTER: &str = r#"(?:[^"\\\x00-\x1f]|\\["\\bfnrt]|\\u000[0-7bef]|\\u001[0-9a-f])"#;

/// The most work to spend on finding whether a language is empty.
const EMPTINESS_FUEL: u64 = 50_000;

/// No reply is longer, so a greater count need not be told from it.
pub const MAX_COUNT: usize = 1 << 24;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Terminal(usize);

#[derive(Clone, PartialEq, Eq, Hash)]
enum Expression {
    Literal(String),
    /// In the syntax of Rust's `regex`.
    Regex(String),
    Concat(Vec<Terminal>),
    Or(Vec<Terminal>),
    And(Vec<Terminal>),
    Not(Terminal),
}

/// A quantifier, in the syntax that Lark and regular expressions share.
pub fn quantifier(Counts { min, max }: Counts) -> String {
    let max = max.filter(|&max| max < MAX_COUNT).map_or(String::new(), |max| max.to_string());
    format!("{{{},{max}}}", min.min(MAX_COUNT))
}

/// A regular expression for the spellings of these characters.
fn spellings(class: &ClassUnicode) -> String {
    let mut plain = class.clone();
    let specials = [('\0', '\x1f'), ('"', '"'), ('\\', '\\')];
    let mut escaped = ClassUnicode::new(specials.map(|(first, last)| ClassUnicodeRange::new(first, last)));
    plain.difference(&escaped);
    escaped.intersect(class);
    let written = |ch: char| match ch.is_ascii_alphanumeric() {
        true => ch.to_string(),
        false => format!("\\x{{{:x}}}", u32::from(ch)),
    };
    let range = |range: &ClassUnicodeRange| match range.len() {
        1 => written(range.start()),
        _ => format!("{}-{}", written(range.start()), written(range.end())),
    };
    let ranges: String = plain.iter().map(range).collect();
    let plain = format!("[{}]", if ranges.is_empty() { r"^\s\S" } else { &ranges });
    let escapes: Vec<_> = escaped
        .iter()
        .flat_map(|range| range.start()..=range.end())
        .map(|ch| contents(&ch.to_string()))
        .collect();
    // Escapes that differ only in their last character share a class.
    let groups = escapes.chunk_by(|a, b| a[..a.len() - 1] == b[..b.len() - 1]).map(|group| {
        let lasts: String = group.iter().filter_map(|escape| escape.chars().last()).map(written).collect();
        format!("|\\{}[{lasts}]", &group[0][..group[0].len() - 1])
    });
    if escapes.is_empty() { plain } else { format!("(?:{plain}{})", groups.collect::<String>()) }
}

/// A string as JSON writes it, without its quotes.
fn contents(text: &str) -> String {
    let quoted = Value::from(text).to_string();
    quoted[1..quoted.len() - 1].into()
}

/// A regular expression for the spellings of what `regex` matches, taking any assertion in it to hold.
fn without_assertions(regex: &Regex) -> String {
    let each = |parts: &[Regex]| parts.iter().map(without_assertions).collect::<Vec<_>>();
    match regex {
        Regex::Class(class) => spellings(class),
        Regex::Concat(parts) => each(parts).concat(),
        Regex::Alternation(parts) => format!("(?:{})", each(parts).join("|")),
        Regex::Repeat { inner, min, max } => {
            let counts = Counts { min: *min as usize, max: max.map(|max| max as usize) };
            format!("(?:{}){}", without_assertions(inner), quantifier(counts))
        }
        _ => String::new(),
    }
}

/// Whether a regular expression has an assertion that the grammar can enforce.
fn has_assertion(regex: &Regex) -> bool {
    regex.contains(|part| {
        matches!(part, Regex::Start | Regex::End | Regex::LookAround { is_behind: false, .. })
    })
}

/// Terminals that are written alike are one terminal. Where a method gives `None`, the language is empty.
#[derive(Default)]
pub struct Terminals {
    expressions: Vec<Expression>,
    known: HashMap<Expression, Terminal>,
    patterns: HashMap<String, Option<Terminal>>,
    emptiness: HashMap<Terminal, Option<bool>>,
    /// How much work finding emptiness has taken, in derivre's units.
    pub cost: u64,
}

impl Terminals {
    fn add(&mut self, expression: Expression) -> Terminal {
        *self.known.entry(expression).or_insert_with_key(|expression| {
            self.expressions.push(expression.clone());
            Terminal(self.expressions.len() - 1)
        })
    }

    pub fn literal(&mut self, text: &str) -> Terminal {
        self.add(Expression::Literal(text.into()))
    }

    pub fn regex(&mut self, regex: &str) -> Terminal {
        self.add(Expression::Regex(regex.into()))
    }

    pub fn or(&mut self, parts: Vec<Terminal>) -> Option<Terminal> {
        if parts.len() > 1 { Some(self.add(Expression::Or(parts))) } else { parts.first().copied() }
    }

    /// The intersection of `first` and `others`.
    pub fn and(&mut self, first: Terminal, others: Vec<Terminal>) -> Terminal {
        if others.is_empty() { first } else { self.add(Expression::And([vec![first], others].concat())) }
    }

    /// The complement has bytes that are not text, so it is only for intersecting.
    pub fn not(&mut self, other: Terminal) -> Terminal {
        self.add(Expression::Not(other))
    }

    /// The contents of every string with so many characters.
    pub fn characters(&mut self, counts: Counts) -> Terminal {
        self.regex(&format!("{CHARACTER}{}", quantifier(counts)))
    }

    /// The contents of these strings.
    pub fn one_of<'a>(&mut self, texts: impl IntoIterator<Item = &'a str>) -> Option<Terminal> {
        let parts = texts.into_iter().map(|text| self.literal(&contents(text))).collect();
        self.or(parts)
    }

    pub fn quoted(&mut self, contents: Terminal) -> Terminal {
        let quote = self.literal("\"");
        self.add(Expression::Concat(vec![quote, contents, quote]))
    }

    /// The contents of the strings in which `pattern` has a match. Look-behind, word boundaries and assertions
    /// inside a loop are taken to hold, so only validation enforces those.
    pub fn matching(&mut self, pattern: &Pattern) -> Option<Terminal> {
        if let Some(&known) = self.patterns.get(&pattern.source) {
            return known;
        }
        let any = self.characters(Counts::default());
        let is_anchored = pattern.regex.contains(|part| matches!(part, Regex::Start));
        let at_start = is_anchored.then(|| self.followed_by(&pattern.regex, any, true)).flatten();
        let later = self.followed_by(&pattern.regex, any, false);
        let anywhere = later.map(|later| self.add(Expression::Concat(vec![any, later])));
        let terminal = self.or(at_start.into_iter().chain(anywhere).collect());
        self.patterns.insert(pattern.source.clone(), terminal);
        terminal
    }

    fn concat(&mut self, regex: String, rest: Terminal) -> Terminal {
        if regex.is_empty() {
            return rest;
        }
        let first = self.add(Expression::Regex(regex));
        if rest == self.literal("") { first } else { self.add(Expression::Concat(vec![first, rest])) }
    }

    /// A match of `regex`, and then `rest` up to the end of the string. Knowing what follows turns a look-ahead
    /// into an intersection.
    fn followed_by(&mut self, regex: &Regex, rest: Terminal, is_at_start: bool) -> Option<Terminal> {
        let any = self.characters(Counts::default());
        match regex {
            _ if !has_assertion(regex) => Some(self.concat(without_assertions(regex), rest)),
            Regex::Start => is_at_start.then_some(rest),
            Regex::End => {
                let nothing = self.literal("");
                Some(if rest == any { nothing } else { self.and(nothing, vec![rest]) })
            }
            Regex::Concat(parts) => {
                let runs: Vec<_> = parts.chunk_by(|a, b| !has_assertion(a) && !has_assertion(b)).collect();
                let nullable = runs.iter().take_while(|run| run.iter().all(Regex::is_nullable)).count();
                runs.iter().enumerate().try_rfold(rest, |rest, (index, run)| match run {
                    [only] => self.followed_by(only, rest, is_at_start && index <= nullable),
                    _ => Some(self.concat(run.iter().map(without_assertions).collect(), rest)),
                })
            }
            Regex::Alternation(parts) => {
                let each =
                    parts.iter().filter_map(|part| self.followed_by(part, rest, is_at_start)).collect();
                self.or(each)
            }
            Regex::Repeat { inner, min, max: Some(1) } => {
                let once = self.followed_by(inner, rest, is_at_start);
                self.or(once.into_iter().chain((*min == 0).then_some(rest)).collect())
            }
            Regex::LookAround { inner, is_behind: false, is_negated } => {
                let Some(ahead) = self.followed_by(inner, any, is_at_start) else {
                    return is_negated.then_some(rest);
                };
                let ahead = if *is_negated { self.not(ahead) } else { ahead };
                Some(self.and(rest, vec![ahead]))
            }
            _ => {
                let matched = self.concat(without_assertions(regex), rest);
                // A loop such as `(^a$)+` has an anchor, and so is only tried at the start.
                (is_at_start || !regex.contains(|part| matches!(part, Regex::Start))).then_some(matched)
            }
        }
    }

    /// `None` if the language is too complex to tell, and so too complex for a mask.
    pub fn is_empty(&mut self, terminal: Terminal) -> Option<bool> {
        if let Some(&known) = self.emptiness.get(&terminal) {
            return known;
        }
        let mut builder = RegexBuilder::new();
        let built = self.build(terminal, &mut builder, &mut HashMap::new());
        let regex = built.and_then(|built| builder.into_regex_limited(built, EMPTINESS_FUEL).ok());
        self.cost += regex.as_ref().map_or(EMPTINESS_FUEL, |regex| regex.cost());
        let is_empty = regex.map(|mut regex| regex.always_empty());
        self.emptiness.insert(terminal, is_empty);
        is_empty
    }

    fn build(
        &self,
        terminal: Terminal,
        builder: &mut RegexBuilder,
        built: &mut HashMap<Terminal, ExprRef>,
    ) -> Option<ExprRef> {
        if let Some(&known) = built.get(&terminal) {
            return Some(known);
        }
        let mut each = |parts: &[Terminal]| {
            parts
                .iter()
                .map(|&part| self.build(part, builder, built).map(RegexAst::ExprRef))
                .collect::<Option<Vec<_>>>()
        };
        let ast = match &self.expressions[terminal.0] {
            Expression::Literal(text) => RegexAst::Literal(text.clone()),
            Expression::Regex(regex) => RegexAst::Regex(regex.clone()),
            Expression::Concat(parts) => RegexAst::Concat(each(parts)?),
            Expression::Or(parts) => RegexAst::Or(each(parts)?),
            Expression::And(parts) => RegexAst::And(each(parts)?),
            Expression::Not(other) => RegexAst::Not(Box::new(each(&[*other])?.pop()?)),
        };
        let expression = builder.mk(&ast).ok()?;
        built.insert(terminal, expression);
        Some(expression)
    }

    /// How Lark refers to a terminal. `namespace` keeps its name apart from those of other schemas.
    pub fn name(&self, terminal: Terminal, namespace: usize) -> String {
        match &self.expressions[terminal.0] {
            // Lark's strings are JSON's, except that they cannot hold a raw DEL.
            Expression::Literal(text) => Value::from(&text[..]).to_string().replace('\x7f', r"\u007f"),
            _ => format!("J{namespace}_{}", terminal.0),
        }
    }

    pub fn write(&self, namespace: usize, lark: &mut String) {
        let joined = |parts: &[Terminal], operator: &str| {
            parts.iter().map(|&part| self.name(part, namespace)).collect::<Vec<_>>().join(operator)
        };
        for (index, expression) in self.expressions.iter().enumerate() {
            let body = match expression {
                Expression::Literal(_) => continue,
                Expression::Regex(regex) => format!("/{regex}/"),
                Expression::Concat(parts) => joined(parts, " "),
                Expression::Or(parts) => joined(parts, " | "),
                Expression::And(parts) => joined(parts, " & "),
                Expression::Not(other) => format!("~{}", self.name(*other, namespace)),
            };
            *lark += &format!("{}: {body}\n", self.name(Terminal(index), namespace));
        }
    }
}
