//! What a reranker (a cross-encoder) reads, and what its output means: a query and a document go in as one
//! sequence, and its classifier's logits become a score.

use minnow_engine::{
    Result, Token, ensure, error,
    gguf::{Metadata, ValueType},
    spec::ModelSpec,
    tokenizer::Tokenizer,
};

use super::pooling::too_many_tokens;

const TEMPLATE_KEY: &str = "tokenizer.chat_template.rerank";

/// Joining a prompt's parts changes only the few tokens where they meet.
const MAX_TOKENS_SAVED_BY_JOINING: usize = 16;

pub struct Reranker {
    /// The prompt before the query, between it and the document, and after that. A model with none, such as BERT,
    /// has its tokenizer's delimiters there.
    template: Option<[String; 3]>,
    /// Of two classes, whether the first means relevant. It does in Qwen3-Reranker's `yes` and `no`, and not in
    /// the `LABEL_0` and `LABEL_1` of transformers.
    is_first_relevant: bool,
}

impl Reranker {
    /// `None` for a model of another kind.
    pub(crate) fn new(spec: &ModelSpec, metadata: &Metadata) -> Result<Option<Self>> {
        let Some(classes) = spec.class_count() else { return Ok(None) };
        ensure!(
            classes <= 2,
            UnsupportedModel,
            "the model sorts texts into {classes} classes, and a reranker has one or two"
        );
        let split = |template: &str| {
            let (before, rest) = template.split_once("{query}")?;
            let (between, after) = rest.split_once("{document}")?;
            Some([before, between, after].map(String::from))
        };
        let unusable =
            || error!(UnsupportedModel, "metadata {TEMPLATE_KEY} needs {{query}} and then {{document}}");
        let template = metadata.string(TEMPLATE_KEY)?.map(|template| split(template).ok_or_else(unusable));
        let labels =
            metadata.array(&format!("{}.classifier.output_labels", spec.architecture), ValueType::String)?;
        let is_first_relevant = labels.is_some_and(|labels| labels.items().next() == Some(b"yes"));
        Ok(Some(Self { template: template.transpose()?, is_first_relevant }))
    }

    /// The log-odds that the document is relevant: a lone logit, or the difference of two.
    pub(super) fn score(&self, logits: &[f64]) -> f64 {
        match *logits {
            [yes, no] if self.is_first_relevant => yes - no,
            [no, yes] => yes - no,
            _ => logits[0],
        }
    }

    pub(super) fn pair_encoder<'a>(
        &'a self,
        tokenizer: &'a Tokenizer,
        query: &'a str,
    ) -> Result<PairEncoder<'a>> {
        let mut encoder = PairEncoder {
            tokenizer,
            template: self.template.as_ref(),
            delimiters: tokenizer.pair_delimiters(),
            query,
            query_tokens: Vec::new(),
        };
        for (index, part) in self.template.iter().flatten().enumerate() {
            // A space before a text belongs to its first word.
            let part = part.strip_suffix(' ').filter(|_| index < 2).unwrap_or(part);
            encoder.delimiters[index] = tokenizer.encode(part, true);
        }
        encoder.query_tokens = encoder.encode_text(0, query)?;
        Ok(encoder)
    }
}

/// Encodes one query with each of its documents.
pub struct PairEncoder<'a> {
    tokenizer: &'a Tokenizer,
    template: Option<&'a [String; 3]>,
    /// The tokens before the query, between it and the document, and after that.
    delimiters: [Vec<Token>; 3],
    query: &'a str,
    query_tokens: Vec<Token>,
}

impl PairEncoder<'_> {
    /// `parts` are the template's text and the user's in turn. Only the former can give a special token.
    fn encode_guarded(&self, parts: &[&str]) -> Result<Vec<Token>> {
        let markup = self.template.into_iter().flatten().map(String::as_str);
        let guard = self.tokenizer.guard(&parts.concat(), markup)?;
        let mut prompt = String::new();
        for (index, part) in parts.iter().enumerate() {
            if index % 2 == 1 { prompt += &guard.protect(part) } else { prompt += part }
        }
        Ok(self.tokenizer.encode_guarded(&prompt, Some(&guard)))
    }

    /// The text that follows the delimiter at `index`, by itself.
    fn encode_text(&self, index: usize, text: &str) -> Result<Vec<Token>> {
        match self.template {
            Some(template) => {
                self.encode_guarded(&[if template[index].ends_with(' ') { " " } else { "" }, text])
            }
            None => Ok(self.tokenizer.encode(text, false)),
        }
    }

    /// With `truncate`, the longer of the two texts is cut first, as in sentence-transformers.
    pub fn encode(&self, document: &str, limit: usize, truncate: bool) -> Result<Vec<Token>> {
        let (query_tokens, document_tokens) = (&self.query_tokens, self.encode_text(1, document)?);
        let [before, between, after] = &self.delimiters;
        let fixed = before.len() + between.len() + after.len();
        let mut length = fixed + query_tokens.len() + document_tokens.len();
        // The model was trained on prompts that were tokenized whole.
        if let Some([before, between, after]) = self.template
            && length <= limit + MAX_TOKENS_SAVED_BY_JOINING
        {
            let whole = self.encode_guarded(&[before, self.query, between, document, after])?;
            if whole.len() <= limit {
                return Ok(whole);
            }
            length = whole.len();
        }
        if length > limit && !truncate {
            return Err(too_many_tokens("with the query, it", length, limit));
        }
        let room = limit.saturating_sub(fixed);
        ensure!(
            length <= limit || room >= 2,
            ContextOverflow,
            "the reranker's prompt has {fixed} tokens of its own, and the context only {limit}"
        );
        let half = (room + usize::from(query_tokens.len() > document_tokens.len())) / 2;
        let query_length = query_tokens.len().min(half.max(room.saturating_sub(document_tokens.len())));
        let document_length = document_tokens.len().min(room - query_length);
        Ok([before, &query_tokens[..query_length], between, &document_tokens[..document_length], after]
            .concat())
    }
}
