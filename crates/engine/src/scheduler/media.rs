//! Spans of a prompt whose rows are an encoder's embeddings, such as a picture's.
//!
//! A span's tokens are made from a digest of its content. So the prefix cache and saved KV caches tell two
//! pictures apart as they do two texts, and a span that they cover is never encoded.

use alloc::{rc::Rc, vec::Vec};
use core::ops::Range;

use super::{Scheduler, SequenceId, sequence::Sequence};
use crate::{Token, batch::Batch, spec::SpanAttention};

/// No vocabulary reaches this.
const MEDIA_BIT: Token = 1 << 31;

/// The tokens that stand in a prompt for `count` rows of the content with this digest.
pub fn media_tokens(digest: &[u8; 32], count: usize) -> impl Iterator<Item = Token> {
    digest.as_chunks().0.iter().map(|&word| Token::from_le_bytes(word) | MEDIA_BIT).cycle().take(count)
}

pub fn is_media_token(token: Token) -> bool {
    token >= MEDIA_BIT
}

/// A grid of embeddings, in row-major order from the position `start`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MediaSpan {
    pub start: usize,
    pub height: usize,
    pub width: usize,
}

#[allow(clippy::len_without_is_empty, reason = "a span is never empty")]
impl MediaSpan {
    pub fn len(&self) -> usize {
        self.height * self.width
    }

    pub fn end(&self) -> usize {
        self.start + self.len()
    }
}

/// A sequence's spans.
#[derive(Default)]
pub struct Media {
    /// In order.
    spans: Vec<MediaSpan>,
    /// For a window of audio, its spectrogram, from which its one span can be encoded again.
    pub mel: Option<Rc<[f32]>>,
    /// The index and the embeddings of the one span that is being computed: `[span.len(), parts, hidden_size]`.
    embeddings: Option<(usize, Rc<[f32]>)>,
}

impl Media {
    /// The first span that has rows from `position` on, and whether its embeddings are here.
    pub fn next_span(&self, position: usize) -> Option<(usize, bool)> {
        let index = self.spans.iter().position(|span| span.end() > position)?;
        Some((index, self.embeddings.as_ref().is_some_and(|held| held.0 == index)))
    }

    /// Where a chunk that would cover `wanted` must end: before any span that has no embeddings, and not inside
    /// one that attends both ways.
    pub fn chunk_end(&self, wanted: Range<usize>, attention: SpanAttention) -> usize {
        let Some((index, is_ready)) = self.next_span(wanted.start) else { return wanted.end };
        let span = self.spans[index];
        let before_span = span.start.clamp(wanted.start, wanted.end);
        if !is_ready {
            return before_span;
        }
        let is_cut =
            attention != SpanAttention::Causal && (before_span + 1..span.end()).contains(&wanted.end);
        match (is_cut, span.start > wanted.start) {
            (true, true) => span.start,
            (true, false) => span.end(),
            (false, _) => self.spans.get(index + 1).map_or(wanted.end, |next| next.start.min(wanted.end)),
        }
    }

    /// Completes the last `count` rows of a batch, which are this sequence's.
    pub fn fill_rows(&self, batch: &mut Batch, count: usize, attention: SpanAttention) {
        if self.spans.is_empty() {
            return;
        }
        let first = batch.rows.len() - count;
        for row in &mut batch.rows[first..] {
            let position = row.position as usize;
            let passed = self.spans.partition_point(|span| span.end() <= position);
            // In M-RoPE, a grid takes only as many positions as its longer side.
            let saved: usize =
                self.spans[..passed].iter().map(|span| span.len() - span.height.max(span.width)).sum();
            row.axes = [(position - saved) as u32; 3];
            let Some(span) = self.spans.get(passed).filter(|span| span.start <= position) else { continue };
            let Some((_, embeddings)) = &self.embeddings else { continue };
            let index = position - span.start;
            let floats = embeddings.len() / span.len();
            row.token = 0;
            row.axes = [0, index / span.width, index % span.width]
                .map(|offset| (span.start - saved + offset) as u32);
            row.embedding = Some((batch.embeddings.len() / floats) as u32);
            batch.embeddings.extend_from_slice(&embeddings[index * floats..][..floats]);
            let end = span.end() as u32;
            row.span_ends = match attention {
                SpanAttention::Causal => [0, 0],
                SpanAttention::Bidirectional => [end, end],
                SpanAttention::BidirectionalInWindows => [0, end],
            };
        }
    }

    /// Frees the embeddings once the rows before `position` include all of theirs.
    pub fn release_before(&mut self, position: usize) {
        self.embeddings.take_if(|(index, _)| self.spans[*index].end() <= position);
    }
}

impl Scheduler {
    /// Names the spans, in order, of a sequence that was just added. Its tokens there are [`media_tokens`].
    pub fn set_spans(&mut self, id: SequenceId, spans: Vec<MediaSpan>) {
        if let Some(sequence) = self.waiting.iter_mut().find(|sequence| sequence.id == id) {
            sequence.media.spans = spans;
        }
    }

    /// The sequence, and the index of its span, that is next in need of embeddings. Until it has them, it gets no
    /// rows from that span on, so a batch may be empty.
    pub fn wanted_span(&self) -> Option<(SequenceId, usize)> {
        self.running.iter().find_map(|Sequence { id, media, computed, .. }| {
            let (index, is_ready) = media.next_span(*computed)?;
            (!is_ready).then_some((*id, index))
        })
    }

    /// Answers [`wanted_span`](Self::wanted_span). `embeddings`: `[span.len(), parts, hidden_size]`.
    pub fn provide_embeddings(&mut self, id: SequenceId, index: usize, embeddings: Rc<[f32]>) {
        let sequence = self.running.iter_mut().chain(&mut self.waiting).find(|sequence| sequence.id == id);
        if let Some(sequence) = sequence.filter(|sequence| index < sequence.media.spans.len()) {
            sequence.media.embeddings = Some((index, embeddings));
        }
    }
}
