//! Reads a request to a search model, and writes its reply: OpenAI's embeddings, or reranking in the shape that
//! Jina, Cohere and llama-server share.

use base64::{Engine, engine::general_purpose::STANDARD};
use minnow_engine::{Result, error};
use serde_json::{Value, json};

use super::{SearchEndpoint, options::ignore_bookkeeping};
use crate::{
    EmbedOptions, LoadedModel, PoolingRequest,
    fields::{Fields, UNBOUNDED, one_or_more},
};

const MAX_TEXTS: usize = 2048;

enum Format {
    Embeddings {
        is_base64: bool,
    },
    /// `documents` is empty unless the reply repeats them.
    Rerank {
        top_n: usize,
        documents: Vec<String>,
    },
}

pub struct SearchResponder {
    format: Format,
    tokens: usize,
    model: String,
}

fn required<T>(value: Option<T>, name: &str) -> Result<T> {
    value.ok_or_else(|| error!(InvalidArgument, "{name} is missing"))
}

fn within_limit(texts: Option<Vec<String>>) -> Option<Vec<String>> {
    texts.filter(|texts| (1..=MAX_TEXTS).contains(&texts.len()))
}

fn read_embeddings(mut fields: Fields, loaded: &LoadedModel) -> Result<(Format, PoolingRequest)> {
    let texts = fields.read("input", "a string, or a list of 1 to 2048 strings", |input| {
        within_limit(one_or_more(input, |text| Some(text.to_owned())))
    })?;
    let texts = required(texts, "input")?;
    let options = EmbedOptions::read(&mut fields)?;
    let is_base64 = fields.choice("encoding_format", &["float", "base64"])? == Some("base64");
    fields.finish()?;
    let request = PoolingRequest::embed(loaded, &texts, options, &|error, index| {
        error.within(&format!("input[{index}]"))
    })?;
    Ok((Format::Embeddings { is_base64 }, request))
}

fn read_rerank(mut fields: Fields, loaded: &LoadedModel) -> Result<(Format, PoolingRequest)> {
    let query = required(fields.text("query")?, "query")?;
    let documents = fields.read("documents", "a list of 1 to 2048 strings, or of { text }", |list| {
        let text = |document: &Value| document.get("text").unwrap_or(document).as_str().map(str::to_owned);
        within_limit(list.as_array()?.iter().map(text).collect())
    })?;
    let mut documents = required(documents, "documents")?;
    let top_n = fields.count("top_n", 1..=UNBOUNDED)?.unwrap_or(usize::MAX);
    let returns_documents = fields.flag("return_documents")? == Some(true);
    let truncate = fields.flag("truncate")? == Some(true);
    fields.finish()?;
    let request = PoolingRequest::rerank(loaded, (query, &documents), truncate, &|error, index| {
        error.within(&format!("documents[{index}]"))
    })?;
    if !returns_documents {
        documents.clear();
    }
    Ok((Format::Rerank { top_n, documents }, request))
}

impl SearchResponder {
    /// `name` is the model's name if the body has none.
    pub fn read(
        endpoint: SearchEndpoint,
        body: &Value,
        loaded: &LoadedModel,
        name: &str,
    ) -> Result<(Self, PoolingRequest)> {
        let mut fields = Fields::new(body, "the request", "field")?;
        ignore_bookkeeping(&mut fields);
        let model = fields.text("model")?.unwrap_or(name).into();
        let (format, request) = match endpoint {
            SearchEndpoint::Embeddings => read_embeddings(fields, loaded)?,
            SearchEndpoint::Rerank => read_rerank(fields, loaded)?,
        };
        Ok((Self { format, tokens: request.token_count(), model }, request))
    }

    /// The response's body, for the results in [`Event::Pooled`](crate::Event::Pooled).
    pub fn finish(&self, results: &[Vec<f32>]) -> Value {
        let mut entries = Vec::new();
        let list = match &self.format {
            Format::Embeddings { is_base64 } => {
                for (index, vector) in results.iter().enumerate() {
                    let embedding = match is_base64 {
                        true => STANDARD
                            .encode(Vec::from_iter(vector.iter().flat_map(|x| x.to_le_bytes())))
                            .into(),
                        false => Value::from(&vector[..]),
                    };
                    entries.push(json!({ "object": "embedding", "index": index, "embedding": embedding }));
                }
                "data"
            }
            Format::Rerank { top_n, documents } => {
                for index in best_first(results).into_iter().take(*top_n) {
                    let mut entry = json!({ "index": index, "relevance_score": results[index][0] });
                    if let Some(text) = documents.get(index) {
                        entry["document"] = json!({ "text": text });
                    }
                    entries.push(entry);
                }
                "results"
            }
        };
        let mut body = json!({ "object": "list", "model": self.model });
        body[list] = entries.into();
        body["usage"] = json!({ "prompt_tokens": self.tokens, "total_tokens": self.tokens });
        body
    }
}

/// Equal scores stay in order. An insertion sort is enough for [`MAX_TEXTS`], and adds far less to the wasm module
/// than the standard sort.
fn best_first(scores: &[Vec<f32>]) -> Vec<usize> {
    let mut order: Vec<usize> = Vec::new();
    for (index, score) in scores.iter().enumerate() {
        order.insert(order.partition_point(|&other| scores[other][0] >= score[0]), index);
    }
    order
}
