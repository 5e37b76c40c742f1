//! A request to transcribe or to translate a file. Its windows are decoded on another thread and run on the model, in
//! turn.

use std::mem;

use minnow_engine::{Result, speech::Window};
use minnow_native::audio::AudioFile;
use minnow_runtime::{
    Model, RequestId,
    openai::{SpeechEndpoint, TranscriptFormat, read_speech_form, speech_response},
    speech::{TranscribeOptions, Transcript, TranscriptState, WindowResult},
};
use serde_json::Value;

use super::engine_loop::Output;

pub struct Transcription {
    endpoint: SpeechEndpoint,
    format: TranscriptFormat,
    options: TranscribeOptions,
    state: TranscriptState,
    transcript: Transcript,
    /// Absent while another thread has it.
    audio: Option<AudioFile>,
}

impl Transcription {
    pub fn read(endpoint: SpeechEndpoint, form: &Value) -> Result<Self> {
        let (options, format) = read_speech_form(endpoint, form)?;
        let options = TranscribeOptions::from_json(&options)?;
        let (state, transcript) = Default::default();
        Ok(Self { endpoint, format, options, state, transcript, audio: None })
    }

    pub fn start_window(
        &mut self,
        model: &mut Model,
        id: RequestId,
        (audio, window): (AudioFile, Window),
    ) -> Result<()> {
        self.audio = Some(audio);
        model.start_window(id, &self.options, mem::take(&mut self.state), window)
    }

    /// Takes a window's result. Returns the file, if it has another window.
    pub fn advance(&mut self, result: WindowResult) -> Result<Option<AudioFile>> {
        self.transcript.add(&result);
        self.state = result.state;
        let Some(mut audio) = self.audio.take() else { return Ok(None) };
        if audio.advance(result.advance) {
            Ok(Some(audio))
        } else {
            audio.decoder().ensure_whole().map(|()| None)
        }
    }

    pub fn response(&self) -> Output {
        let (content_type, text) = speech_response(self.endpoint, self.format, &self.transcript);
        Output::Text { content_type, text }
    }
}
