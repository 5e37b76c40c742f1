//! Requests to a search model. Each text to embed, or each query with a document to rerank, is one sequence, whose
//! output rows are pooled into one: their mean, the first (CLS) or the last.

use std::ops::Range;

use minnow_engine::{Error, Result, Token, backend::Backend, ensure, spec::Pooling};

use crate::{
    EmbedOptions, LoadedModel,
    chat::prompt::{text_limit, too_much_text},
    fields::invalid_value,
    openai::ModelKind,
};

/// Adds to an error which of a request's texts it is about.
pub type NameText<'a> = &'a dyn Fn(Error, usize) -> Error;

/// It ends with [`Event::Pooled`](crate::Event::Pooled).
pub struct PoolingRequest {
    pub(super) sequences: Vec<Vec<Token>>,
    /// How many of an output row's values are used.
    pub(super) dimensions: usize,
}

impl PoolingRequest {
    /// Gives an L2-normalised vector for each text. A text that does not fit fails here, before any is embedded.
    pub fn embed(
        loaded: &LoadedModel,
        texts: &[String],
        options: EmbedOptions,
        name: NameText,
    ) -> Result<Self> {
        ModelKind::of(loaded).ensure_is(ModelKind::Embedding)?;
        let dimensions = options.dimensions.unwrap_or(loaded.output_size);
        if dimensions > loaded.output_size {
            let expected = format!("at most the model's {}", loaded.output_size);
            return Err(invalid_value("dimensions", &expected, &dimensions.into()));
        }
        Self::new(texts, dimensions, name, &|text| tokens_to_embed(loaded, text, options.truncate))
    }

    /// Gives a vector of one score for each document: see [`Reranker::score`](super::reranker::Reranker::score).
    pub fn rerank(
        loaded: &LoadedModel,
        (query, documents): (&str, &[String]),
        truncate: bool,
        name: NameText,
    ) -> Result<Self> {
        let Some(reranker) = &loaded.reranker else {
            return Err(ModelKind::of(loaded).cannot_be(ModelKind::Rerank));
        };
        let query = within_text_limit(loaded, query, truncate)?;
        let encoder = reranker.pair_encoder(&loaded.tokenizer, query)?;
        Self::new(documents, loaded.output_size, name, &|document| {
            let document = within_text_limit(loaded, document, truncate)?;
            encoder.encode(document, loaded.placement.context_length, truncate)
        })
    }

    fn new(
        texts: &[String],
        dimensions: usize,
        name: NameText,
        encode: &dyn Fn(&str) -> Result<Vec<Token>>,
    ) -> Result<Self> {
        ensure!(!texts.is_empty(), InvalidArgument, "there are no texts");
        let mut sequences = Vec::new();
        for (index, text) in texts.iter().enumerate() {
            let tokens = encode(text).and_then(|mut tokens| {
                ensure!(!tokens.is_empty(), InvalidArgument, "the text is empty");
                // A truncated text would otherwise keep the memory of all its tokens.
                tokens.shrink_to_fit();
                Ok(tokens)
            });
            sequences.push(tokens.map_err(|error| name(error, index))?);
        }
        Ok(Self { sequences, dimensions })
    }

    /// The tokens of all its sequences.
    pub fn token_count(&self) -> usize {
        self.sequences.iter().map(Vec::len).sum()
    }
}

fn within_text_limit<'a>(loaded: &LoadedModel, text: &'a str, truncate: bool) -> Result<&'a str> {
    if text.len() > text_limit(loaded) && !truncate {
        return Err(too_much_text(loaded));
    }
    Ok(&text[..text.floor_char_boundary(text_limit(loaded))])
}

pub(super) fn too_many_tokens(subject: &str, tokens: usize, limit: usize) -> Error {
    minnow_engine::error!(
        ContextOverflow,
        "{subject} has {tokens} tokens, and the context only {limit}; shorten it, or pass truncate: true"
    )
}

fn tokens_to_embed(loaded: &LoadedModel, text: &str, truncate: bool) -> Result<Vec<Token>> {
    let limit = loaded.placement.context_length;
    let mut tokens = loaded.tokenizer.encode_document(within_text_limit(loaded, text, truncate)?);
    if let (true, Some(&last)) = (tokens.len() > limit, tokens.last()) {
        if !truncate {
            return Err(too_many_tokens("the text", tokens.len(), limit));
        }
        tokens.truncate(limit);
        // The text itself never gives a control token, so this is the closing one (SEP or EOS), which must stay.
        if loaded.tokenizer.is_control(last) {
            tokens[limit - 1] = last;
        }
    }
    Ok(tokens)
}

/// A sequence's embedding, or its score. `outputs` are its outputs in the batch that has just finished.
pub(super) fn pool(loaded: &mut LoadedModel, outputs: Range<usize>, dimensions: usize) -> Result<Vec<f32>> {
    let pooled = match loaded.pooling {
        Some(Pooling::Mean) => outputs,
        Some(Pooling::Cls) => outputs.start..outputs.start + 1,
        Some(Pooling::Last) | None => outputs.end - 1..outputs.end,
    };
    let mean = mean(&mut *loaded.backend, pooled, dimensions);
    let vector: Vec<_> = match &loaded.reranker {
        Some(reranker) => vec![reranker.score(&mean) as f32],
        None => {
            let norm = mean.iter().map(|x| x * x).sum::<f64>().sqrt();
            mean.iter().map(|x| (x / norm) as f32).collect()
        }
    };
    ensure!(
        vector.iter().all(|x| x.is_finite()),
        CorruptModel,
        "the model's output is zero or not finite, so its weights are damaged"
    );
    Ok(vector)
}

fn mean(backend: &mut dyn Backend, outputs: Range<usize>, dimensions: usize) -> Vec<f64> {
    let weight = 1.0 / outputs.len() as f64;
    let mut mean = vec![0.0; dimensions];
    for output in outputs {
        mean.iter_mut().zip(backend.logits(output)).for_each(|(mean, x)| *mean += weight * f64::from(*x));
    }
    mean
}
