//! The bindings for speech. The worker calls `melBins` before any other, since it refuses a text model, for which
//! the second wasm file that holds them has not been fetched.

use minnow_engine::{error, speech::Window};
use minnow_runtime::{
    RequestId,
    openai::{Endpoint, SpeechEndpoint, read_speech_form, speech_response},
    parse_json,
    speech::{TranscribeOptions, Transcript, TranscriptState},
};
use serde_json::json;
use wasm_bindgen::prelude::*;

use crate::{Thrown, engine::Engine};

fn speech_endpoint(name: &str) -> Result<SpeechEndpoint, Thrown> {
    match Endpoint::named(name) {
        Some(Endpoint::Speech(endpoint)) => Ok(endpoint),
        _ => Err(error!(InvalidArgument, "no endpoint for speech is named \"{name}\"").into()),
    }
}

#[wasm_bindgen]
impl Engine {
    /// What `audio.wasm` needs to prepare a window.
    #[wasm_bindgen(js_name = melBins)]
    pub fn mel_bins(&self) -> Result<usize, Thrown> {
        Ok(self.model.mel_bins()?)
    }

    /// Starts to transcribe a window from `audio.wasm`. `state` is from the result of the window before.
    #[wasm_bindgen(js_name = startWindow)]
    #[inline(never)]
    pub fn start_window(
        &mut self,
        id: RequestId,
        window: &[u8],
        options: &str,
        state: &str,
    ) -> Result<(), Thrown> {
        let options = TranscribeOptions::from_json(&parse_json(options)?)?;
        let state = TranscriptState::from_json(&parse_json(state)?)?;
        let window = Window::from_bytes(window).ok_or_else(|| error!(Internal, "a window is damaged"))?;
        Ok(self.model.start_window(id, &options, state, window)?)
    }

    /// The options for `startWindow`, from the text fields of a form in OpenAI's format.
    #[wasm_bindgen(js_name = speechOptions)]
    #[inline(never)]
    pub fn speech_options(&self, endpoint: &str, fields: &str) -> Result<String, Thrown> {
        Ok(read_speech_form(speech_endpoint(endpoint)?, &parse_json(fields)?)?.0.to_string())
    }

    /// The response to such a form, once its file has been transcribed.
    #[wasm_bindgen(js_name = speechResponse)]
    #[inline(never)]
    pub fn speech_response(&self, endpoint: &str, fields: &str, transcript: &str) -> Result<String, Thrown> {
        let endpoint = speech_endpoint(endpoint)?;
        let (_, format) = read_speech_form(endpoint, &parse_json(fields)?)?;
        let (content_type, body) =
            speech_response(endpoint, format, &Transcript::from_json(&parse_json(transcript)?)?);
        Ok(json!({ "contentType": content_type, "body": body }).to_string())
    }
}
