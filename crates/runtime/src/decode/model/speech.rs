//! Runs the windows of transcriptions. Each is one sequence, which waits for the audio encoder as a prompt with a
//! picture waits for the image encoder.

use minnow_engine::{
    Result, ensure,
    speech::{WINDOW_SAMPLES, Window},
};

use super::{Event, Model, RequestId, admission::ensure_room};
use crate::{
    LoadedModel,
    openai::ModelKind,
    speech::{
        TranscribeOptions, TranscriptState, WindowResult,
        decoder::{Next, WindowDecoder},
    },
};

pub struct ActiveWindow {
    pub id: RequestId,
    decoder: WindowDecoder,
    /// It then has no sequence, and ends with the next step.
    is_silent: bool,
}

impl Model {
    /// The mel bins of this model's [`Window`]s. It fails unless this is a speech model.
    pub fn mel_bins(&self) -> Result<usize> {
        ModelKind::of(&self.loaded).ensure_is(ModelKind::Speech)?;
        Ok(self.loaded.mel_bins)
    }

    /// Queues a window, which ends with [`Event::Transcribed`]. `state` comes from the result of the one before.
    #[inline(never)]
    pub fn start_window(
        &mut self,
        id: RequestId,
        options: &TranscribeOptions,
        state: TranscriptState,
        window: Window,
    ) -> Result<()> {
        self.mel_bins()?;
        ensure_room(self.windows.len())?;
        ensure!(window.samples <= WINDOW_SAMPLES, InvalidArgument, "a window is at most 30 seconds");
        let LoadedModel { tokenizer, placement, .. } = &self.loaded;
        let decoder = WindowDecoder::new(tokenizer, placement.context_length, options, state, &window)?;
        let is_silent = window.mel.is_empty();
        if !is_silent {
            self.scheduler.add_window(id, window.mel.into(), &[decoder.start_token()]);
        }
        self.windows.push(ActiveWindow { id, decoder, is_silent });
        Ok(())
    }

    /// Runs one window to its end, for callers that may block and have no other request.
    pub fn transcribe_window(
        &mut self,
        id: RequestId,
        options: &TranscribeOptions,
        state: TranscriptState,
        window: Window,
    ) -> Result<WindowResult> {
        self.start_window(id, options, state, window)?;
        self.run_until(id, |event| match event {
            Event::Transcribed(_, result) => Ok(Some(*result)),
            _ => Ok(None),
        })
    }

    /// Ends a silent window, or gives the encoder a slice of work. Returns the step's events, if that ends the step.
    #[inline(never)]
    pub(super) fn step_windows(&mut self) -> Option<Vec<Event>> {
        if let Some(index) = self.windows.iter().position(|window| window.is_silent) {
            let ActiveWindow { id, mut decoder, .. } = self.windows.remove(index);
            self.waker.wake_by_ref();
            return Some(vec![Event::Transcribed(id, decoder.silence().into())]);
        }
        let encoder = self.loaded.audio_encoder.as_mut().filter(|_| self.in_flight.is_empty())?;
        let (id, error) = encoder.step(&mut self.scheduler, &self.waker).err()?;
        Some(self.fail_encoding(id, error))
    }

    /// Takes the logits of `self.windows[index]`, which are the batch's `output`. Returns its event, if it has ended.
    #[inline(never)]
    pub(super) fn advance_window(&mut self, index: usize, output: usize) -> Option<Event> {
        let LoadedModel { backend, tokenizer, .. } = &mut self.loaded;
        let ActiveWindow { id, ref mut decoder, .. } = self.windows[index];
        let event = match decoder.advance(&mut backend.logits(output)[..tokenizer.len()], tokenizer) {
            Ok(Next::Append(token)) => {
                self.scheduler.append(id, &[token]);
                return None;
            }
            Ok(Next::Restart(prompt)) => {
                self.scheduler.restart_window(id, &prompt);
                return None;
            }
            Ok(Next::Done(result)) => Event::Transcribed(id, result.into()),
            Err(error) => Event::Done(id, Err(error)),
        };
        self.cancel(id);
        Some(event)
    }
}
