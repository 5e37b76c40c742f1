//! The models that a host serves, and the choice of one for a request.

use minnow_engine::{ensure, spec::Pooling};
use serde_json::{Value, json};

use super::{ApiError, Endpoint};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ModelKind {
    /// It generates text.
    Chat,
    Embedding,
}

impl ModelKind {
    pub fn from_pooling(pooling: Option<Pooling>) -> Self {
        if pooling.is_some() { Self::Embedding } else { Self::Chat }
    }

    fn name(self) -> &'static str {
        match self {
            Self::Chat => "chat",
            Self::Embedding => "embedding",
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
