//! The merge loop that BPE and SentencePiece share: it merges the best-ranked adjacent pair of symbols until
//! none is left.

use alloc::{collections::BinaryHeap, vec::Vec};
use core::{cmp::Reverse, iter, ops::Range};

use hashbrown::HashMap;

use super::vocabulary::Vocabulary;
use crate::{
    Result, Token,
    gguf::{Metadata, ValueType},
};

const NONE: usize = usize::MAX;

/// A longer word is merged a window at a time, since each symbol takes about 70 bytes while it is merged.
const WINDOW_BYTES: usize = 8 << 10;

/// A byte range of the input, and its token if it has one.
#[derive(Clone)]
pub struct Symbol {
    pub bytes: Range<usize>,
    pub token: Option<Token>,
}

/// A file's list of merges: for a pair of tokens, its rank and the token that it makes.
pub struct Merges(HashMap<(Token, Token), (u32, Token)>);

impl Merges {
    pub fn new(metadata: &Metadata, vocabulary: &Vocabulary) -> Result<Self> {
        let rules = metadata
            .require("tokenizer.ggml.merges", |metadata, key| metadata.array(key, ValueType::String))?;
        // Not sized by the list alone, since millions of empty rules fit in a header.
        let mut merges = HashMap::with_capacity(rules.len().min(4 * vocabulary.len()));
        let mut joined = Vec::new();
        for (rank, rule) in (0..).zip(rules.items()) {
            let Some(space) = rule.iter().skip(1).position(|&byte| byte == b' ') else { continue };
            let left = &rule[..=space];
            let right = &rule[space + 2..];
            joined.clear();
            joined.extend_from_slice(left);
            joined.extend_from_slice(right);
            if let [Some(left), Some(right), Some(token)] =
                [left, right, &joined].map(|text| vocabulary.find_ordinary(text))
            {
                merges.entry((left, right)).or_insert((rank, token));
            }
        }
        Ok(Self(merges))
    }

    #[inline(never)]
    pub fn merge_pair(&self, left: &Symbol, right: &Symbol) -> Option<(u32, Token)> {
        self.0.get(&(left.token?, right.token?)).copied()
    }
}

struct Node {
    symbol: Symbol,
    previous: usize,
    next: usize,
}

/// Ordered by rank and then by place, so the leftmost of equal pairs is merged first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Candidate {
    rank: u32,
    left: usize,
    /// Where the pair ended when it was queued. If that has changed, one side has been merged since.
    end: usize,
    token: Token,
}

/// Keeps its buffers between words. A heap makes a window of n symbols cost O(n log n).
#[derive(Default)]
pub struct Merger {
    nodes: Vec<Node>,
    queue: BinaryHeap<Reverse<Candidate>>,
}

impl Merger {
    /// Appends the tokens of a word of `length` bytes.
    ///
    /// `symbol_at` gives the smallest symbol that starts at a byte. `merge_pair` gives a pair's rank, where
    /// lower is better, and the token that it makes. `emit` appends the tokens of a symbol that is fully
    /// merged.
    ///
    /// Windows overlap by one symbol. If the later window starts with that same symbol, no merge would have
    /// crossed either of its edges in the whole word, so the result is exact. If not, the word starts again
    /// in wider windows.
    pub fn encode(
        &mut self,
        length: usize,
        symbol_at: impl Fn(usize) -> Symbol,
        merge_pair: impl Fn(&Symbol, &Symbol) -> Option<(u32, Token)>,
        emit: impl Fn(&Symbol, &mut Vec<Token>),
        tokens: &mut Vec<Token>,
    ) {
        let tokens_before = tokens.len();
        let mut window = WINDOW_BYTES;
        // The bytes of the last symbol that was emitted, with which the next window starts.
        let mut overlap = 0..0;
        while overlap.end < length {
            let end = length.min(overlap.end.saturating_add(window));
            let starting_at = |at: usize| (at < end).then(|| symbol_at(at));
            let symbols = iter::successors(starting_at(overlap.start), |last| starting_at(last.bytes.end));
            let mut merged = self.merge(symbols, &merge_pair);
            let agrees = overlap.is_empty() || merged.next().is_some_and(|first| first.bytes == overlap);
            // Symbols near the window's end may yet merge with what follows.
            let settled_end = if end == length { length } else { end - window / 16 };
            let resumed_at = overlap.end;
            for symbol in merged.take_while(|symbol| agrees && symbol.bytes.end <= settled_end) {
                emit(symbol, tokens);
                overlap = symbol.bytes.clone();
            }
            if overlap.end == resumed_at {
                tokens.truncate(tokens_before);
                window = window.saturating_mul(2);
                overlap = 0..0;
            }
        }
    }

    fn merge(
        &mut self,
        symbols: impl Iterator<Item = Symbol>,
        merge_pair: impl Fn(&Symbol, &Symbol) -> Option<(u32, Token)>,
    ) -> impl Iterator<Item = &Symbol> {
        let Self { nodes, queue } = self;
        nodes.clear();
        nodes.extend(symbols.enumerate().map(|(at, symbol)| Node {
            symbol,
            previous: at.wrapping_sub(1),
            next: at + 1,
        }));
        let candidate = |nodes: &[Node], left: usize| {
            let first = nodes.get(left)?;
            let second = &nodes.get(first.next)?.symbol;
            merge_pair(&first.symbol, second)
                .map(|(rank, token)| Reverse(Candidate { rank, left, end: second.bytes.end, token }))
        };
        queue.extend((0..nodes.len()).filter_map(|left| candidate(nodes, left)));
        while let Some(Reverse(Candidate { left, end, token, .. })) = queue.pop() {
            let right = nodes[left].next;
            if nodes.get(right).is_none_or(|right| right.symbol.bytes.end != end) {
                continue;
            }
            let after = core::mem::replace(&mut nodes[right].next, NONE);
            nodes[left].symbol = Symbol { bytes: nodes[left].symbol.bytes.start..end, token: Some(token) };
            nodes[left].next = after;
            if let Some(after) = nodes.get_mut(after) {
                after.previous = left;
            }
            queue.extend([nodes[left].previous, left].into_iter().filter_map(|left| candidate(nodes, left)));
        }
        nodes.iter().filter(|node| node.next != NONE).map(|node| &node.symbol)
    }
}
