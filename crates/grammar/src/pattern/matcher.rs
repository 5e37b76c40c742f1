//! Matches a regular expression by tracking the set of positions that it can have reached, so it never
//! backtracks.

use std::collections::BTreeSet;

use super::Regex;

/// Indices of characters, ascending.
type Positions = Vec<usize>;

struct Matcher<'a> {
    text: Vec<char>,
    fuel: &'a mut usize,
}

pub fn is_match(regex: &Regex, text: &str, fuel: &mut usize) -> Option<bool> {
    let mut matcher = Matcher { text: text.chars().collect(), fuel };
    Some(!matcher.ends_from_anywhere(regex)?.is_empty())
}

impl Matcher<'_> {
    fn ends_from_anywhere(&mut self, regex: &Regex) -> Option<Positions> {
        self.ends(regex, (0..=self.text.len()).collect())
    }

    fn is_word(&self, at: usize) -> bool {
        self.text.get(at).is_some_and(|&ch| ch.is_ascii_alphanumeric() || ch == '_')
    }

    /// Where a match can end, if it starts at one of `positions`.
    fn ends(&mut self, regex: &Regex, mut positions: Positions) -> Option<Positions> {
        *self.fuel = self.fuel.checked_sub(positions.len())?;
        match regex {
            _ if positions.is_empty() => {}
            Regex::Class(class) => {
                let ranges = class.ranges();
                let has = |&ch: &char| {
                    let index = ranges.partition_point(|range| range.end() < ch);
                    ranges.get(index).is_some_and(|range| range.start() <= ch)
                };
                positions.retain(|&at| self.text.get(at).is_some_and(has));
                positions.iter_mut().for_each(|at| *at += 1);
            }
            Regex::Concat(parts) => return parts.iter().try_fold(positions, |at, part| self.ends(part, at)),
            Regex::Alternation(parts) => {
                let mut reached = BTreeSet::new();
                for part in parts {
                    reached.extend(self.ends(part, positions.clone())?);
                }
                positions = reached.into_iter().collect();
            }
            Regex::Repeat { inner, min, max } => return self.repeat(inner, *min, *max, positions),
            Regex::Start => positions.retain(|&at| at == 0),
            Regex::End => positions.retain(|&at| at == self.text.len()),
            Regex::WordBoundary { is_negated } => {
                positions.retain(|&at| (self.is_word(at.wrapping_sub(1)) != self.is_word(at)) != *is_negated)
            }
            Regex::LookAround { inner, is_behind: true, is_negated } => {
                let ends = self.ends_from_anywhere(inner)?;
                positions.retain(|at| ends.binary_search(at).is_ok() != *is_negated);
            }
            Regex::LookAround { inner, is_behind: false, is_negated } => {
                for at in std::mem::take(&mut positions) {
                    if self.ends(inner, vec![at])?.is_empty() == *is_negated {
                        positions.push(at);
                    }
                }
            }
        }
        Some(positions)
    }

    fn repeat(
        &mut self,
        inner: &Regex,
        min: u32,
        max: Option<u32>,
        mut frontier: Positions,
    ) -> Option<Positions> {
        for _ in 0..min {
            let next = self.ends(inner, frontier.clone())?;
            if next == frontier {
                break;
            }
            frontier = next;
        }
        let mut reached: BTreeSet<_> = frontier.iter().copied().collect();
        for _ in min..max.unwrap_or(u32::MAX) {
            frontier = self.ends(inner, frontier)?;
            frontier.retain(|&at| reached.insert(at));
            if frontier.is_empty() {
                break;
            }
        }
        Some(reached.into_iter().collect())
    }
}
