//! Search models from text to result, against sentence-transformers: the tokenizer, a pair's encoding or a
//! reranker's prompt, pooling, and the head.

use minnow_runtime::{Model, PoolingRequest};
use serde_json::Value;

use super::{Tiny, agreement::assert_near, all, gguf_files::records, requests::embed};
use crate::support::load;

fn search_models() -> impl Iterator<Item = &'static Tiny> {
    all().iter().filter(|tiny| !tiny.record["texts"].is_null())
}

impl Tiny {
    /// A reranker takes the first text as its query.
    pub fn check_texts(&self, model: &mut Model) {
        let texts: Vec<_> =
            records()["texts"].as_array().unwrap().iter().map(|text| text.as_str().unwrap()).collect();
        let found = if model.loaded.reranker.is_some() {
            let documents: Vec<_> = texts[1..].iter().map(|&text| text.into()).collect();
            let request =
                PoolingRequest::rerank(&model.loaded, (texts[0], &documents), false, &|error, _| error);
            model.pool(0, request.unwrap())
        } else {
            embed(model, &texts, false)
        };
        assert_near(&found.unwrap().concat(), self, "texts");
    }
}

#[test]
fn embeddings_and_scores_agree_with_sentence_transformers() {
    assert_eq!(search_models().count(), 7);
    search_models().for_each(|tiny| tiny.check_texts(&mut load(&[&tiny.file], Value::Null).unwrap()));
}
