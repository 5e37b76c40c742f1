//! `score` and `classify`, against the log-probabilities of replies that are decoded a token at a time.

use std::{
    cell::RefCell,
    rc::Rc,
    task::{Poll, Waker},
};

use minnow_engine::{ErrorCode::*, Result, Token, backend::Backend, batch::Batch, random::Random};
use minnow_gpu::{Device, Features};
use minnow_native::devices::{gpu_factory, wait};
use minnow_runtime::{Event, Model, ScoreKind, ScoreRequest};
use serde_json::{Value, json};

use super::{prefix, say, with_template};
use crate::{
    architectures::file,
    requests::drain,
    serving::{Gpus, ask, open, request, tokens},
    support::{CHATML, assert_close, assert_refused, load, tiny_file},
    tokenizers::tokenizer,
};

fn run(model: &mut Model, kind: ScoreKind, input: &Value, texts: Value, options: Value) -> Result<Value> {
    model.score(0, ScoreRequest::from_json(kind, input, &texts, &options)?)
}

fn numbers(results: &Value, name: &str) -> Vec<f64> {
    results.as_array().unwrap().iter().map(|result| result[name].as_f64().unwrap()).collect()
}

fn decoded_logprob(model: &mut Model, prompt: &[Token], continuation: &[Token]) -> f64 {
    let options = json!({ "maxTokens": continuation.len(), "logprobs": 0 });
    model.start(0, request(prompt, &options)).unwrap();
    model.replay(0, 0, continuation).unwrap();
    let reply = drain(model, 1).remove(0).unwrap();
    reply.logprobs.unwrap().iter().map(|chosen| f64::from(chosen.logprob)).sum()
}

/// Scores two random requests while a reply is generated and a third request is cancelled. The tiny models'
/// texts have two letters, so continuations often start alike, or with one another.
fn check_scores(gpus: Gpus, name: &str, options: &Value, random: &mut Random) {
    let mut model = open(gpus, &[file(name)], options, None).unwrap();
    let mut reference = load(&[file(name)], Value::Null).unwrap();
    let mut prompts = Vec::new();
    for id in 0..3 {
        let prompt = tokens([1, 16, 17, 40, 49][random.below(5)], random);
        let mut text =
            |longest| String::from_iter((0..=random.below(longest)).map(|_| ['a', 'b'][random.below(2)]));
        let texts = json!([3, 3, 4, 4, 6, 6, 6, 8, 8, 50].map(&mut text));
        let options = json!({ "cachePrompt": random.below(4) > 0 });
        let scoring =
            ScoreRequest::from_json(ScoreKind::Score, &json!({ "tokens": prompt }), &texts, &options);
        model.start_scoring(id, scoring.unwrap()).unwrap();
        prompts.push((prompt, texts));
    }
    let greedy = json!({ "maxTokens": 30, "temperature": 0, "ignoreEos": true });
    model.start(3, request(&prompts[0].0, &greedy)).unwrap();
    let mut finished = 0;
    while !model.is_idle() {
        for event in model.step() {
            match event {
                Event::Scored(id, results) => {
                    let (prompt, texts) = &prompts[id as usize];
                    for (result, text) in results.as_array().unwrap().iter().zip(texts.as_array().unwrap()) {
                        let tokens = reference.loaded.tokenizer.encode(text.as_str().unwrap(), false);
                        assert_eq!(result["tokens"], json!(tokens));
                        let tolerance = if gpus.is_some() { 0.02 * tokens.len() as f64 } else { 0.0 };
                        let expected = decoded_logprob(&mut reference, prompt, &tokens);
                        assert_close(
                            result["logprob"].as_f64().unwrap(),
                            expected,
                            tolerance,
                            (name, options, text),
                        );
                    }
                    finished += 1;
                    if finished == 2 {
                        (0..3).for_each(|id| model.cancel(id));
                    }
                }
                Event::Done(_, reply) if gpus.is_none() => {
                    assert_eq!(reply.unwrap().tokens, ask(&mut reference, &prompts[0].0, &greedy).tokens)
                }
                Event::Done(_, reply) => assert_eq!(reply.unwrap().tokens.len(), 30),
                _ => {}
            }
        }
    }
    assert!(finished >= 2);
    assert_eq!(model.stats()["cachePages"]["used"], 0, "{name} leaks pages");
}

#[test]
fn scores_equal_decoding_to_the_bit_with_windows_states_and_preemption() {
    let mut random = Random::new(1);
    // The short context forces preemption.
    let all = [json!({}), json!({ "contextLength": 112, "draft": "lookup" }), json!({ "maxConcurrent": 1 })];
    for name in ["llama-3.2", "mistral", "gemma4", "lfm2", "qwen35", "mamba2", "falcon-h1"] {
        all.iter().for_each(|options| check_scores(None, name, options, &mut random));
    }
}

/// Records the rows and the sequences of each batch.
struct Spy(Box<dyn Backend>, Rc<RefCell<Vec<[usize; 2]>>>);

impl Backend for Spy {
    fn load(&mut self, _: usize, _: usize, _: &[u8]) -> Result<()> {
        Ok(())
    }

    fn submit(&mut self, batch: Batch) -> Result<()> {
        self.1.borrow_mut().push([batch.rows.len(), batch.sequences.len()]);
        self.0.submit(batch)
    }

    fn poll(&mut self, waker: &Waker) -> Poll<Result<()>> {
        self.0.poll(waker)
    }

    fn logits(&mut self, output: usize) -> &mut [f32] {
        self.0.logits(output)
    }

    fn cache_bytes(&self) -> u64 {
        self.0.cache_bytes()
    }
}

fn batches(file: &[u8], prompt: &[Token], labels: Value) -> Vec<[usize; 2]> {
    let [mut model, spare] = [(); 2].map(|()| load(&[file], json!({ "draft": "lookup" })).unwrap());
    let seen = Rc::new(RefCell::new(Vec::new()));
    model.loaded.backend = Box::new(Spy(spare.loaded.backend, seen.clone()));
    run(&mut model, ScoreKind::Classify, &json!({ "tokens": prompt }), labels, Value::Null).unwrap();
    // Every case starts with the same three chunks of the prompt.
    assert_eq!(seen.borrow()[..3], [[32, 1]; 3]);
    seen.take().split_off(3)
}

#[test]
fn the_prompt_is_computed_once_and_many_labels_cost_a_row_for_each_node_of_their_trie() {
    let prompt = [9; 100];
    assert_eq!(batches(&tiny_file(), &prompt, json!(["a", "b", "c"])), [[4, 1]]);
    // The other forks compute the four tokens of the prompt's last page again.
    assert_eq!(batches(&tiny_file(), &prompt, json!(["ax", "bx", "cx"])), [[5, 1], [1 + 5, 2]]);
    let labels = Vec::from_iter((0..1000).map(|number| format!("{number:03}")));
    let rows: usize = batches(&tiny_file(), &prompt, json!(labels)).iter().map(|batch| batch[0]).sum();
    assert!((4 + 110..4 + 160).contains(&rows), "{rows}");
    // A recurrent state goes back to its snapshot at the end of the prompt's last whole page.
    assert_eq!(batches(file("qwen35"), &prompt, json!(["aa", "bb", "abb"])), [[5, 1], [10, 2]]);
}

#[test]
fn a_label_that_starts_another_gets_only_the_rest_of_its_probability() {
    let mut model = with_template(CHATML);
    let input = json!("Hi");
    let labels = ["ab", "b", "a", "abc", "ad"];
    let scores = run(&mut model, ScoreKind::Score, &input, json!(labels), Value::Null).unwrap();
    let [ab, b, a, abc, ad] = numbers(&scores, "logprob").iter().map(|it| it.exp()).collect::<Vec<_>>()[..]
    else {
        panic!()
    };
    let expected = [ab - abc, b, a - ab - ad, abc, ad].map(|own| own / (a + b));
    let results = run(&mut model, ScoreKind::Classify, &input, json!(labels), Value::Null).unwrap();
    assert!(numbers(&results, "probability").is_sorted_by(|a, b| a >= b));
    for result in results.as_array().unwrap() {
        let index = labels.iter().position(|label| result["label"] == *label).unwrap();
        assert_close(result["probability"].as_f64().unwrap() / expected[index], 1.0, 1e-9, result);
    }
}

#[test]
fn a_continuation_starts_the_answer_even_where_a_reply_would_start_with_reasoning() {
    let mut model = with_template(&format!("{CHATML}<think>\n"));
    let mut score =
        |input: Value| run(&mut model, ScoreKind::Score, &input, json!(["a"]), Value::Null).unwrap();
    assert_eq!(score(json!("Hi")), score(json!({ "prompt": "<s>user\nHi</s><s>assistant\n" })));
    let prefilled = score(json!([say("user", "Hi"), prefix("So")]));
    assert_eq!(prefilled, score(json!({ "prompt": "<s>user\nHi</s><s>assistant\nSo" })));
}

#[test]
#[cfg_attr(lacks_data, ignore = "it needs the public test data")]
fn a_continuation_is_tokenized_as_in_the_whole_text() {
    let text = "The first president was George Washington.\n\n    if (x == 1234) { return '小魚 🐟'; }  done";
    for tokenizer in ["gpt-2", "llama-spm", "qwen2"].map(tokenizer) {
        for (cut, _) in text.char_indices() {
            let prompt = tokenizer.encode(&text[..cut], false);
            let tail = tokenizer.prompt_tail(&prompt, 0);
            let joined = [&prompt[..tail.start], &tail.encode_with(&text[cut..])].concat();
            assert_eq!(joined, tokenizer.encode(text, false), "{:?}", &text[..cut]);
        }
    }
}

#[test]
fn bad_requests_are_refused_and_a_long_prompt_may_be_cut() {
    let mut model = load(&[&tiny_file()], json!({ "contextLength": 64 })).unwrap();
    let input = json!({ "tokens": vec![9; 60] });
    let refused = [
        (json!([]), json!({}), InvalidArgument, "labels must be a list"),
        (json!("a"), json!({}), InvalidArgument, "labels must be a list"),
        (json!(["a", ""]), json!({}), InvalidArgument, "not empty"),
        (json!(vec!["a"; 10_001]), json!({}), InvalidArgument, "10000"),
        (json!(["a", "b", "a"]), json!({}), InvalidArgument, "\"a\" is given twice"),
        (json!(["a"]), json!({ "temperature": 0 }), InvalidArgument, "temperature"),
        (json!(["a"]), json!({ "adapter": "none" }), InvalidArgument, "no adapter"),
        (json!(["a", "bcdef"]), json!({}), ContextOverflow, "labels[1] have 65 tokens"),
        (json!(["a".repeat(2 << 20)]), json!({}), ContextOverflow, "bytes of text"),
    ];
    for (labels, options, code, cause) in refused {
        assert_refused(run(&mut model, ScoreKind::Classify, &input, labels, options), code, cause);
    }
    let only = run(&mut model, ScoreKind::Classify, &input, json!(["bcde"]), Value::Null).unwrap();
    assert_eq!(only, json!([{ "label": "bcde", "probability": 1.0 }]));
    run(&mut model, ScoreKind::Classify, &input, json!(["bcdef"]), json!({ "overflow": "drop-oldest" }))
        .unwrap();
    let mut embedder = load(&[file("bert")], Value::Null).unwrap();
    assert_refused(
        run(&mut embedder, ScoreKind::Score, &input, json!(["a"]), Value::Null),
        UnsupportedModel,
        "embed",
    );
}

#[test]
#[cfg_attr(lacks_gpu, ignore = "it needs a GPU adapter")]
fn the_gpu_gives_the_scores_of_the_cpu() {
    let device = wait(Device::open(Features::ALL, true)).unwrap();
    let make = || gpu_factory(device.clone());
    let mut random = Random::new(2);
    check_scores(Some(&make), "mistral", &json!({ "contextLength": 112 }), &mut random);
    check_scores(
        Some(&make),
        "lfm2",
        &json!({ "contextLength": 256, "gpuLayers": 2, "draft": "lookup" }),
        &mut random,
    );
}
