//! Windows of audio, as sequences of an encoder-decoder model.
//!
//! A window starts with a span that has a row for each of the encoder's outputs. Those rows only store
//! cross-attention's keys and values, and the decoder's tokens follow them in the same pages. A window stays out of
//! the prefix cache, so it shares no page with another.

use alloc::{rc::Rc, vec, vec::Vec};

use super::{MediaSpan, PrefixCaching, ScheduledChunk, Scheduler, SequenceId};
use crate::{Token, batch::Batch, limits::MAX_PREFILL_ROWS};

impl Scheduler {
    /// Queues a window, and a prompt of one token or more. `mel`: `[frames, mel_bins]`.
    pub fn add_window(&mut self, id: SequenceId, mel: Rc<[f32]>, prompt: &[Token]) {
        let width = self.pools.needs.encoder_positions;
        self.add(id, [&vec![0; width], prompt].concat(), PrefixCaching::default());
        self.set_spans(id, vec![MediaSpan { start: 0, height: 1, width }]);
        if let Some(sequence) = self.waiting.back_mut() {
            sequence.media.mel = Some(mel);
        }
    }

    /// Decodes a window again from another prompt, while none of its rows are in flight. It keeps the encoder's keys
    /// and values, and those of the tokens that it began with before.
    pub fn restart_window(&mut self, id: SequenceId, prompt: &[Token]) {
        let first = self.pools.needs.encoder_positions;
        let sequence = self.running.iter_mut().chain(&mut self.waiting).find(|sequence| sequence.id == id);
        let Some(sequence) = sequence else { return };
        // The last token is always computed, because its logits are needed.
        let reusable = &prompt[..prompt.len().saturating_sub(1)];
        let common =
            sequence.tokens[first..].iter().zip(reusable).take_while(|(old, new)| old == new).count();
        sequence.rewind(&mut self.pools, sequence.computed.min(first + common));
        sequence.tokens.truncate(first);
        sequence.tokens.extend(prompt);
    }

    /// The window that is next in need of the encoder, and its spectrogram.
    pub(crate) fn wanted_window(&self) -> Option<(SequenceId, &Rc<[f32]>)> {
        let (id, _) = self.wanted_span()?;
        Some((id, self.running.iter().find(|sequence| sequence.id == id)?.media.mel.as_ref()?))
    }

    /// A batch of the encoder's output, if any is yet to be stored. It can have no tokens, since it takes other
    /// operations.
    #[inline(never)]
    pub(super) fn schedule_encoder_rows(&mut self) -> Option<(Batch, Vec<ScheduledChunk>)> {
        let sequence = self
            .running
            .iter_mut()
            .find(|sequence| sequence.media.next_span(sequence.computed) == Some((0, true)))?;
        let rows = MAX_PREFILL_ROWS.min(self.pools.needs.encoder_positions - sequence.computed);
        let mut batch = Batch::default();
        sequence.push(&mut self.pools, &mut batch, &vec![0; rows], sequence.computed, 0);
        Some((batch, vec![ScheduledChunk { id: sequence.id, fork: 0, rows, outputs: 0 }]))
    }
}
