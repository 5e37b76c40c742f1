//! Requests end to end: continuous batching, cancellation, the prefix cache, finish reasons and validation.

use minnow_engine::{ErrorCode::*, generation::FinishReason};
use minnow_runtime::{Event, Model, Reply, Request, TokenizeOptions};
use serde_json::{Value, json};

use crate::support::{assert_refused, generate, load, tiny_file};

fn tiny(options: Value) -> Model {
    load(&[&tiny_file()], options).unwrap()
}

pub fn request(index: usize) -> Request {
    let options =
        json!({ "maxTokens": 30, "seed": index, "temperature": 1.5, "ignoreEos": true, "logprobs": 1 });
    Request::from_json(
        &json!({ "prompt": "the same start, ".repeat(1 + index % 3) + &index.to_string() }),
        &options,
        0,
    )
    .unwrap()
}

/// Runs until idle, and checks that each reply is the text that was streamed.
pub fn drain(model: &mut Model, count: usize) -> Vec<Option<Reply>> {
    let mut replies = vec![None; count];
    let mut texts = vec![String::new(); count];
    while !model.is_idle() {
        for event in model.step() {
            match event {
                Event::Token(id, text) => texts[id as usize] += &text,
                Event::Done(id, reply) => {
                    assert_eq!(replies[id as usize].insert(reply.unwrap()).text, texts[id as usize]);
                }
                other => panic!("{other:?}"),
            }
        }
    }
    replies
}

#[test]
fn concurrent_requests_equal_their_solo_runs_to_the_bit() {
    let solo: Vec<_> =
        (0..7).map(|index| tiny(Value::Null).generate(0, request(index), |_| Ok(())).unwrap()).collect();
    assert_ne!(solo[0].tokens, solo[3].tokens);
    // The short context forces preemption.
    for options in [json!({ "threads": 3 }), json!({ "contextLength": 112 }), json!({ "maxConcurrent": 1 })] {
        let mut model = tiny(options.clone());
        (0..7).for_each(|index| model.start(index as u32, request(index)).unwrap());
        for (together, solo) in drain(&mut model, 7).into_iter().zip(&solo) {
            assert_eq!(together.unwrap().logprobs, solo.logprobs, "{options}");
        }
    }
}

#[test]
fn a_cancelled_request_is_silent_and_disturbs_no_other() {
    let mut model = tiny(Value::Null);
    let solo = model.generate(9, request(1), |_| Ok(())).unwrap();
    (0..2).for_each(|index| model.start(index as u32, request(index)).unwrap());
    model.cancel(0);
    let replies = drain(&mut model, 2);
    assert!(replies[0].is_none());
    assert_eq!(replies[1].as_ref().unwrap().tokens, solo.tokens);
}

#[test]
fn a_repeated_prompt_hits_the_prefix_cache_unless_that_is_turned_off() {
    let mut model = tiny(Value::Null);
    let mut ask = |cache: bool| {
        let options = json!({ "maxTokens": 3, "logprobs": 1, "cachePrompt": cache });
        let reply = generate(&mut model, json!({ "tokens": vec![9; 48] }), options).unwrap();
        (reply.cached_tokens, reply.logprobs)
    };
    let runs = [false, true, true, false].map(&mut ask);
    assert_eq!(runs.each_ref().map(|run| run.0), [0, 0, 32, 0]);
    assert!(runs.iter().all(|run| run.1 == runs[0].1));
}

#[test]
fn replies_end_for_the_right_reason() {
    let mut model = tiny(json!({ "contextLength": 20 }));
    let mut ask = |options| {
        let reply = generate(&mut model, json!({ "tokens": [1, 9] }), options).unwrap();
        (reply.finish_reason, reply.tokens.len(), reply.text)
    };
    let letter = (3 + b'x').to_string();
    let end = "2";
    assert_eq!(ask(json!({ "logitBias": { end: 99 } })), (FinishReason::End, 0, "".into()));
    assert_eq!(
        ask(json!({ "logitBias": { &letter: 99 }, "maxTokens": 2 })),
        (FinishReason::Length, 2, "xx".into())
    );
    assert_eq!(
        ask(json!({ "logitBias": { &letter: 99 }, "stop": "xxx" })),
        (FinishReason::Stop, 3, "".into())
    );
    assert_eq!(
        ask(json!({ "logitBias": { &letter: 50, end: 99 }, "ignoreEos": true })),
        (FinishReason::Length, 18, "x".repeat(18))
    );
}

#[test]
fn a_prompt_gets_one_bos() {
    let model = tiny(Value::Null);
    let starts = |input: Value| {
        model
            .prompt(&Request::from_json(&input, &Value::Null, 0).unwrap())
            .unwrap()
            .iter()
            .take_while(|&&id| id == 1)
            .count()
    };
    assert_eq!(
        [json!("hi"), json!({ "prompt": "hi" }), json!({ "prompt": "<s>hi" }), json!({ "tokens": [9] })]
            .map(starts),
        [1, 1, 1, 0]
    );
    assert_eq!(model.tokenize("</s>", TokenizeOptions { special: true, bos: true }), [1, 2]);
    assert!(!model.tokenize("</s>", TokenizeOptions::default()).contains(&2));
}

#[test]
fn bad_requests_are_refused_and_the_next_one_works() {
    let mut model = tiny(json!({ "contextLength": 64 }));
    let inputs = [
        (json!({ "tokens": vec![9; 64] }), ContextOverflow, "64 tokens"),
        (json!({ "tokens": [300] }), InvalidArgument, "token 300"),
        (json!({ "tokens": [1.5] }), InvalidArgument, "1.5"),
        (json!({ "tokens": [] }), InvalidArgument, "empty"),
        (json!({ "prompt": "a", "tokens": [1] }), InvalidArgument, "exactly one"),
        (json!([]), InvalidArgument, "empty"),
        (json!([{ "role": "user</s>", "content": "" }]), InvalidArgument, "role"),
        (json!([{ "role": "user" }]), InvalidArgument, "message 0"),
        (json!(5), InvalidArgument, "not 5"),
    ];
    for (input, code, cause) in inputs {
        assert_refused(generate(&mut model, input, Value::Null), code, cause);
    }
    let options = [
        (json!({ "max_tokens": 5 }), "did you mean maxTokens"),
        (json!({ "maxTokens": 0 }), "maxTokens"),
        (json!({ "temperature": -1 }), "temperature"),
        (json!({ "temperature": "NaN" }), "NaN"),
        (json!({ "topP": 1.1 }), "topP"),
        (json!({ "topK": 0.5 }), "topK"),
        (json!({ "repeatPenalty": 0 }), "repeatPenalty"),
        (json!({ "stop": [""] }), "stop"),
        (json!({ "logitBias": { "300": 1 } }), "token 300"),
        (json!({ "logitBias": { "word": 1 } }), "logitBias"),
        (json!({ "overflow": "wrap" }), "drop-oldest"),
    ];
    for (options, cause) in options {
        assert_refused(generate(&mut model, json!("hi"), options), InvalidArgument, cause);
    }
    assert_eq!(
        generate(&mut model, json!({ "tokens": vec![9; 63] }), json!({ "ignoreEos": true }))
            .unwrap()
            .tokens
            .len(),
        1
    );
}

#[test]
fn a_full_queue_is_busy() {
    let mut model = tiny(Value::Null);
    assert_refused((0..2000).try_for_each(|id| model.start(id, request(0))), Busy, "waiting");
}
