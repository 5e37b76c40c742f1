//! The models that a host serves, and the choice of one for a request.

use minnow_engine::{Error, ensure, error, spec::ModelSpec};
use serde_json::{Value, json};

use super::{ApiError, Endpoint};
use crate::LoadedModel;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ModelKind {
    /// It generates text.
    Chat,
    Embedding,
    Rerank,
    /// It transcribes audio.
    Speech,
}

impl ModelKind {
    pub fn of(loaded: &LoadedModel) -> Self {
        Self::new(
            loaded.pooling.is_some(),
            loaded.reranker.is_some(),
            loaded.cache_needs.encoder_positions > 0,
        )
    }

    pub fn of_spec(spec: &ModelSpec) -> Self {
        Self::new(spec.pooling().is_some(), spec.class_count().is_some(), spec.audio_encoder.is_some())
    }

    fn new(pools: bool, classifies: bool, takes_audio: bool) -> Self {
        match (pools, classifies) {
            _ if takes_audio => Self::Speech,
            (_, true) => Self::Rerank,
            (true, false) => Self::Embedding,
            (false, false) => Self::Chat,
        }
    }

    pub(crate) fn ensure_is(self, wanted: Self) -> minnow_engine::Result<()> {
        if self == wanted { Ok(()) } else { Err(self.cannot_be(wanted)) }
    }

    /// The error for a call that needs a model of the `wanted` kind.
    pub(crate) fn cannot_be(self, wanted: Self) -> Error {
        let (does, method) = match self {
            Self::Chat => ("generates text", "generate"),
            Self::Embedding => ("makes embeddings", "embed"),
            Self::Rerank => ("reranks documents", "rerank"),
            Self::Speech => ("transcribes speech", "transcribe"),
        };
        let needs = match wanted {
            Self::Chat => {
                return error!(UnsupportedModel, "this model {does}, and cannot generate text; use {method}");
            }
            Self::Embedding => "embed needs an embedding model, such as all-MiniLM-L6-v2",
            Self::Rerank => "rerank needs a reranker, such as ms-marco-MiniLM-L6-v2",
            Self::Speech => "transcribe needs a speech model, such as whisper-base",
        };
        error!(UnsupportedModel, "this model {does}; {needs}")
    }

    fn name(self) -> &'static str {
        match self {
            Self::Chat => "chat",
            Self::Embedding => "embedding",
            Self::Rerank => "rerank",
            Self::Speech => "speech",
        }
    }
}

/// Each model's name and kind. The first of a kind is its default.
#[derive(Clone)]
pub struct ModelList(pub Vec<(String, ModelKind)>);

fn entry((name, kind): &(String, ModelKind)) -> Value {
    json!({ "id": name, "object": "model", "created": 0, "owned_by": "minnow", "kind": kind.name() })
}

impl ModelList {
    pub(super) fn to_json(&self) -> Value {
        json!({ "object": "list", "data": self.0.iter().map(entry).collect::<Value>() })
    }

    pub(super) fn describe(&self, name: &str) -> Result<Value, ApiError> {
        self.find(&Vec::from_iter(0..self.0.len()), Some(name), "model").map(|index| entry(&self.0[index]))
    }

    /// Fails if no model can answer at `endpoint`.
    pub fn ensure_serves(&self, endpoint: Endpoint) -> minnow_engine::Result<()> {
        let wanted = endpoint.model_kind();
        ensure!(
            self.0.iter().any(|(_, kind)| *kind == wanted),
            UnsupportedModel,
            "no {} model is loaded, and this request needs one",
            wanted.name()
        );
        Ok(())
    }

    /// The index of the model that answers a request.
    pub fn choose(&self, endpoint: Endpoint, body: &Value) -> Result<usize, ApiError> {
        self.ensure_serves(endpoint)?;
        let wanted = endpoint.model_kind();
        let candidates = Vec::from_iter((0..self.0.len()).filter(|&index| self.0[index].1 == wanted));
        self.find(&candidates, body["model"].as_str(), &format!("{} model", wanted.name()))
    }

    /// A lone candidate answers to any name, since clients often have one of OpenAI's built in. Among several, a
    /// wrong name is an error, since a guess would give another model's answers with no sign of it.
    fn find(&self, candidates: &[usize], name: Option<&str>, noun: &str) -> Result<usize, ApiError> {
        let name = name.filter(|name| !name.is_empty() && candidates.len() > 1);
        let is_wanted = |&index: &usize| name.is_none_or(|name| name == self.0[index].0);
        candidates.iter().copied().find(is_wanted).ok_or_else(|| {
            let names = Vec::from_iter(candidates.iter().map(|&index| &self.0[index].0[..])).join(", ");
            let message = format!("no {noun} is named {}; the choices are {names}", Value::from(name));
            ApiError::new(404, "model_not_found", message)
        })
    }
}
