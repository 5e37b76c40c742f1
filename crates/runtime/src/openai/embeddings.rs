//! Reads a request for embeddings, and writes its reply.

use base64::{Engine, engine::general_purpose::STANDARD};
use minnow_engine::{Result, error};
use serde_json::{Value, json};

use super::options::ignore_bookkeeping;
use crate::{
    EmbedOptions, Model,
    fields::{Fields, UNBOUNDED, invalid_value, one_or_more},
};

const MAX_TEXTS: usize = 2048;

pub struct Embeddings {
    pub texts: Vec<String>,
    pub options: EmbedOptions,
    tokens: usize,
    model: String,
    is_base64: bool,
    dimensions: Option<usize>,
}

impl Embeddings {
    /// `name` is the model's name if the body has none. A text that does not fit fails here, before any is embedded.
    pub fn read(body: &Value, model: &Model, name: &str) -> Result<Self> {
        let mut fields = Fields::new(body, "the request", "field")?;
        ignore_bookkeeping(&mut fields);
        let texts = fields.read("input", "a string, or a list of 1 to 2048 strings", |input| {
            one_or_more(input, |text| Some(text.to_owned()))
                .filter(|all| (1..=MAX_TEXTS).contains(&all.len()))
        })?;
        let mut request = Self {
            texts: texts.ok_or_else(|| error!(InvalidArgument, "input is missing"))?,
            options: EmbedOptions { truncate: fields.flag("truncate")?.unwrap_or(false) },
            tokens: 0,
            model: fields.text("model")?.unwrap_or(name).into(),
            is_base64: fields.choice("encoding_format", &["float", "base64"])? == Some("base64"),
            dimensions: fields.count("dimensions", 1..=UNBOUNDED)?,
        };
        fields.finish()?;
        for (index, text) in request.texts.iter().enumerate() {
            let tokens = model.tokens_to_embed(text, request.options);
            request.tokens += tokens.map_err(|error| error.within(&format!("input[{index}]")))?.len();
        }
        Ok(request)
    }

    pub fn finish(&self, vectors: &[Vec<f32>]) -> Result<Value> {
        // Only some models are trained for truncated vectors (Matryoshka embeddings), and a GGUF file does
        // not say which.
        let length = vectors.first().map_or(0, Vec::len);
        if let Some(asked) = self.dimensions.filter(|&asked| asked != length) {
            return Err(invalid_value("dimensions", &format!("the model's {length}"), &asked.into()));
        }
        let entry = |(index, vector): (usize, &Vec<f32>)| {
            let embedding = match self.is_base64 {
                true => STANDARD.encode(Vec::from_iter(vector.iter().flat_map(|x| x.to_le_bytes()))).into(),
                false => Value::from(&vector[..]),
            };
            json!({ "object": "embedding", "index": index, "embedding": embedding })
        };
        Ok(json!({
            "object": "list",
            "model": self.model,
            "data": vectors.iter().enumerate().map(entry).collect::<Value>(),
            "usage": { "prompt_tokens": self.tokens, "total_tokens": self.tokens },
        }))
    }
}
