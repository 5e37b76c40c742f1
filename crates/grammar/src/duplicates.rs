//! Finds the tokens that would repeat a key of an object, or a member of an array with `uniqueItems`.
//!
//! No context-free grammar can forbid that, and repeating itself is what a small model most often does. So the
//! JSON so far is scanned, and each token that could end a value is tried on a copy of the scanner.

use std::{collections::HashMap, ops::Range};

/// What a rule of the grammar allows, as far as duplicates go. The numbers in it are other rules.
#[derive(Default)]
pub struct Outline {
    pub arrays: Vec<ArrayOutline>,
    /// The properties that the schema names, with each key as JSON.
    pub named: Vec<(String, usize)>,
    /// The properties whose keys the model chooses.
    pub others: Vec<usize>,
    /// Every value as JSON, if they are a few scalars.
    pub choices: Option<Vec<String>>,
}

pub struct ArrayOutline {
    /// The last is also for all the items after it.
    pub items: Vec<usize>,
    pub is_set: bool,
}

/// An array or object that has been opened.
#[derive(Clone, Default)]
struct Container<'a> {
    is_object: bool,
    is_unique: bool,
    /// Everything that a member of this set can be.
    choices: Option<&'a [String]>,
    /// Where its finished keys or items are in the text.
    seen: Vec<Range<usize>>,
    /// Where the unfinished one starts.
    start: Option<usize>,
    is_after_comma: bool,
    is_after_colon: bool,
}

#[derive(Clone, Default)]
struct Scanner<'a> {
    open: Vec<Container<'a>>,
    is_in_string: bool,
    is_escaped: bool,
    has_found_duplicate: bool,
}

impl Scanner<'_> {
    fn begin(&mut self, at: usize) {
        if let Some(container) = self.open.last_mut().filter(|container| !container.is_after_colon) {
            container.start.get_or_insert(at);
        }
    }

    fn end(&mut self, text: &[u8], at: usize) {
        let Some(container) = self.open.last_mut() else { return };
        let Some(start) = container.start.take() else { return };
        self.has_found_duplicate |=
            container.is_unique && container.seen.iter().any(|other| text[other.clone()] == text[start..at]);
        container.seen.push(start..at);
        container.is_after_comma = false;
    }

    fn scan(&mut self, text: &[u8], from: usize) {
        for (at, &byte) in text.iter().enumerate().skip(from) {
            match byte {
                _ if self.is_escaped => self.is_escaped = false,
                b'\\' => self.is_escaped = true,
                b'"' => {
                    if self.is_in_string {
                        self.end(text, at + 1)
                    } else {
                        self.begin(at)
                    }
                    self.is_in_string = !self.is_in_string;
                }
                _ if self.is_in_string => {}
                b'[' | b'{' => {
                    self.begin(at);
                    self.open.push(Container { is_object: byte == b'{', ..Container::default() });
                }
                b']' | b'}' => {
                    self.end(text, at);
                    self.open.pop();
                    self.end(text, at + 1);
                }
                b',' | b':' => {
                    self.end(text, at);
                    if let Some(container) = self.open.last_mut() {
                        (container.is_after_comma, container.is_after_colon) = (byte == b',', byte == b':');
                    }
                }
                b' ' => {}
                _ => self.begin(at),
            }
        }
    }

    /// Whether a set's next member has been started, and can only become one that it already has.
    fn is_stuck(&self, text: &[u8]) -> bool {
        let Some(Container { choices: Some(choices), seen, start, is_after_comma, .. }) = self.open.last()
        else {
            return false;
        };
        let begun = &text[start.unwrap_or(text.len())..];
        let is_unused = |choice: &[u8]| seen.iter().all(|member| text[member.clone()] != *choice);
        (start.is_some() || *is_after_comma)
            && !choices
                .iter()
                .map(String::as_bytes)
                .any(|choice| choice.starts_with(begun) && is_unused(choice))
    }
}

pub struct DuplicateFinder<'a> {
    text: Vec<u8>,
    scanner: Scanner<'a>,
}

impl<'a> DuplicateFinder<'a> {
    /// `json` is the start of a value of rule 0. Returns `None` if nothing that is open could get a duplicate.
    pub fn new(outlines: &'a HashMap<usize, Outline>, json: &str) -> Option<Self> {
        let text = Vec::from(json);
        let mut scanner = Scanner::default();
        scanner.scan(&text, 0);
        // With alternatives in the schema, a value may be of any of several rules.
        let mut rules = vec![0];
        for container in &mut scanner.open {
            let possible = rules.iter().filter_map(|rule| outlines.get(rule));
            let mut inner: Vec<_> = if container.is_object {
                container.is_unique = possible.clone().any(|outline| !outline.others.is_empty());
                let key = container.seen.last().map(|key| &text[key.clone()]);
                let values = |outline: &Outline| {
                    let named = outline.named.iter().filter(|(name, _)| Some(name.as_bytes()) == key);
                    let named: Vec<_> = named.map(|&(_, rule)| rule).collect();
                    if named.is_empty() { outline.others.clone() } else { named }
                };
                possible.flat_map(values).collect()
            } else {
                let arrays: Vec<_> = possible.flat_map(|outline| &outline.arrays).collect();
                container.is_unique = !arrays.is_empty() && arrays.iter().all(|array| array.is_set);
                if let [ArrayOutline { items, is_set: true }] = arrays[..]
                    && let [item] = &items[..]
                {
                    container.choices = outlines.get(item).and_then(|outline| outline.choices.as_deref());
                }
                arrays
                    .iter()
                    .map(|array| array.items[container.seen.len().min(array.items.len() - 1)])
                    .collect()
            };
            inner.sort_unstable();
            inner.dedup();
            rules = inner;
        }
        scanner.open.iter().any(|container| container.is_unique).then_some(Self { text, scanner })
    }

    /// Whether a token with these bytes would make a duplicate, or leave no way around one.
    pub fn repeats(&mut self, piece: &[u8]) -> bool {
        let has_choices = self.scanner.open.last().is_some_and(|container| container.choices.is_some());
        if !has_choices && !piece.iter().any(|byte| matches!(byte, b'"' | b',' | b']' | b'}')) {
            return false;
        }
        let length = self.text.len();
        self.text.extend(piece);
        let mut scanner = self.scanner.clone();
        scanner.scan(&self.text, length);
        let repeats = scanner.has_found_duplicate || scanner.is_stuck(&self.text);
        self.text.truncate(length);
        repeats
    }
}
