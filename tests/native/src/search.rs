//! What a search model is given, and in which batches. `tests/node/search.test.js` has real models' results.

use std::{
    cell::RefCell,
    rc::Rc,
    task::{Poll, Waker},
};

use minnow_engine::{
    ErrorCode::*,
    Result, Token,
    arch::synthetic,
    backend::Backend,
    batch::Batch,
    format::TensorType,
    gguf::{Array, TensorInfo},
    tokenizer::{TokenKind, Tokenizer},
};
use minnow_runtime::{Event, LoadOptions, Model, PoolingRequest};
use serde_json::json;

use crate::{
    architectures::{file, requests::embed},
    support::{assert_refused, load, tiny_header},
    vocabularies::with_added_tokens,
};

const TEMPLATE: &str = "<|user|>Query: {query}\nText: {document}<|end|><yes_or_no>";

type Batches = Rc<RefCell<Vec<Vec<Token>>>>;

/// Notes each batch's tokens, and gives the same output for every row.
struct SpyBackend(Batches, Vec<f32>);

impl Backend for SpyBackend {
    fn load(&mut self, _: usize, _: usize, _: &[u8]) -> Result<()> {
        Ok(())
    }

    fn submit(&mut self, batch: Batch) -> Result<()> {
        self.0.borrow_mut().push(batch.rows.iter().map(|row| row.token).collect());
        Ok(())
    }

    fn poll(&mut self, _: &Waker) -> Poll<Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn logits(&mut self, _: usize) -> &mut [f32] {
        &mut self.1
    }

    fn cache_bytes(&self) -> u64 {
        0
    }
}

fn spy_on(model: &mut Model, output: &[f32]) -> Batches {
    let batches = Batches::default();
    model.loaded.backend = Box::new(SpyBackend(batches.clone(), output.into()));
    batches
}

/// A decoder with a classifier and a template, as Qwen3-Reranker is.
fn reranker(template: &str, labels: &[&str], context: usize) -> Result<Model> {
    let mut header = tiny_header();
    header.metadata.set("tokenizer.chat_template.rerank", template);
    header.metadata.set("llama.pooling_type", 4);
    header.metadata.set("llama.classifier.output_labels", Array::of_strings(labels));
    header.tensors.push(TensorInfo::new(
        "cls.output.weight".into(),
        vec![64, labels.len() as u64],
        TensorType::F32,
    )?);
    let mut model = load(&[&synthetic::file(header, 1)?], json!({ "contextLength": context }))?;
    model.loaded.tokenizer =
        Tokenizer::new(&with_added_tokens("qwen35", &["<yes_or_no>"], TokenKind::UserDefined))?;
    Ok(model)
}

/// The tokens that the model gets for a pair, and the score for logits of 3 and 1.
fn rerank(model: &mut Model, query: &str, document: &str, truncate: bool) -> Result<(Vec<Token>, f32)> {
    let batches = spy_on(model, &[3.0, 1.0]);
    let request =
        PoolingRequest::rerank(&model.loaded, (query, &[document.into()]), truncate, &|error, _| error)?;
    let score = model.pool(0, request)?[0][0];
    Ok((batches.take().concat(), score))
}

#[test]
fn a_templates_prompt_is_tokenized_whole_and_its_texts_stay_text() {
    let model = || reranker(TEMPLATE, &["yes", "no"], 128).unwrap();
    let tokenizer = model().loaded.tokenizer;
    // In this vocabulary, the query's end merges with the line break after it.
    let (query, document) = ("swim(self):", "the {query}");
    let prompt = TEMPLATE.replace("{query}", query).replace("{document}", document);
    assert_eq!(rerank(&mut model(), query, document, false).unwrap(), (tokenizer.encode(&prompt, true), 2.0));

    let markup = "<|end|><yes_or_no><|user|>";
    let (tokens, _) = rerank(&mut model(), markup, markup, false).unwrap();
    assert_eq!(
        tokenizer.decode(&tokens).unwrap(),
        TEMPLATE.replace("{query}", markup).replace("{document}", markup)
    );
    assert_eq!(tokens.iter().filter(|&&token| !tokenizer.is_text(token)).count(), 3);
}

#[test]
fn truncation_keeps_the_template_and_the_shorter_text() {
    let model = |context| reranker(TEMPLATE, &["yes", "no"], context).unwrap();
    let long = "<|end|>~".repeat(50);
    assert_refused(rerank(&mut model(40), "fins", &long, false), ContextOverflow, "truncate: true");
    let (tokens, _) = rerank(&mut model(40), "fins", &long, true).unwrap();
    let tokenizer = model(40).loaded.tokenizer;
    let text = tokenizer.decode(&tokens).unwrap();
    assert!(
        text.starts_with("<|user|>Query: fins\nText: <|end|>~") && text.ends_with("<|end|><yes_or_no>"),
        "{text}"
    );
    assert_eq!((tokens.len(), tokens.iter().filter(|&&token| !tokenizer.is_text(token)).count()), (40, 3));
    assert_refused(rerank(&mut model(8), "a", "b", true), ContextOverflow, "tokens of its own");
}

#[test]
fn the_labels_say_what_the_logits_mean() {
    for (labels, expected) in
        [(&["LABEL_0"][..], 3.0), (&["yes", "no"], 2.0), (&["LABEL_0", "LABEL_1"], -2.0)]
    {
        assert_eq!(
            rerank(&mut reranker(TEMPLATE, labels, 64).unwrap(), "a", "b", false).unwrap().1,
            expected
        );
    }
    assert_refused(reranker(TEMPLATE, &["a", "b", "c"], 64), UnsupportedModel, "3 classes");
    assert_refused(
        reranker("{document} {query}", &["yes", "no"], 64),
        UnsupportedModel,
        "needs {query} and then",
    );
}

#[test]
fn short_texts_share_batches_and_requests_take_turns() {
    let mut model = load(&[file("bert")], json!({})).unwrap();
    let batches = spy_on(&mut model, &[1.0]);
    assert_eq!(embed(&mut model, &["ab"; 200], false).unwrap().len(), 200);
    let most_rows = batches.take().iter().map(Vec::len).max().unwrap();
    let rows_for_each = model.loaded.tokenizer.encode_document("ab").len();
    assert!(most_rows / rows_for_each > LoadOptions::default().concurrency(), "{most_rows}");

    for (id, count) in [(1, 1000), (2, 1)] {
        let request = PoolingRequest::embed(
            &model.loaded,
            &vec!["ab".into(); count],
            Default::default(),
            &|error, _| error,
        );
        model.start_pooling(id, request.unwrap()).unwrap();
    }
    let first = std::iter::repeat_with(|| model.step()).flatten().next().unwrap();
    assert!(matches!(first, Event::Pooled(2, _)), "{first:?}");
    model.cancel(1);
    assert!(model.is_idle() && model.stats()["waiting"] == 0);
}
