//! Tool calls. Each published chat template renders calls in its model's format. The grammar must accept that
//! text, and the parser must recover the calls from it.

use std::fs;

use minnow_engine::{
    ErrorCode::*,
    tokenizer::{TokenKind, Tokenizer},
};
use minnow_runtime::{Model, Request};
use serde_json::{Value, json};

use super::{run_script, run_token_script, scripted_model};
use crate::{
    support::{assert_refused, data},
    vocabularies::with_added_tokens,
};

/// The test data lacks its template. It is Gemma 4's format with other tokens.
const FUNCTION_GEMMA: &str = "FunctionGemma";
const FUNCTION_GEMMA_TOKENS: [(&str, &str); 4] = [
    ("<|tool_call>", "<start_function_call>"),
    ("<tool_call|>", "<end_function_call>"),
    ("<|\"|>", "<escape>"),
    ("<|tool_response>", "<start_function_response>"),
];

/// A template, what its calls start with, and what follows them.
const FAMILIES: [(&str, &str, &str); 12] = [
    ("Qwen-Qwen2.5-7B-Instruct", "<tool_call>", "<|im_end|>"),
    ("Qwen3.5-4B", "<tool_call>", "<|im_end|>"),
    ("NousResearch-Hermes-3-Llama-3.1-8B-tool_use", "<tool_call>", "<|im_end|>"),
    ("HuggingFaceTB-SmolLM3-3B", "<tool_call>", "<|im_end|>"),
    ("meta-llama-Llama-3.2-3B-Instruct", "{\"name\"", "<|eot_id|>"),
    ("mistralai-Mistral-Nemo-Instruct-2407", "[TOOL_CALLS]", "</s>"),
    ("mistralai-Ministral-3-14B-Reasoning-2512", "[TOOL_CALLS]", "</s>"),
    ("LFM2-8B-A1B", "<|tool_call_start|>", "<|im_end|>"),
    ("ollama-gemma4_e2b", "<|tool_call>", "<|tool_response>"),
    (FUNCTION_GEMMA, "<start_function_call>", "<start_function_response>"),
    ("ort-phi-4-mini", "<|tool_call|>", "<|end|>"),
    // This template has no tool-call format, and accepts neither system nor tool messages.
    ("google-gemma-2-2b-it", "<tool_call>", "<end_of_turn>"),
];

fn tools() -> Value {
    let properties = json!({
        "city": { "type": "string" },
        "days": { "type": "integer", "minimum": 1, "maximum": 9 },
        "exact": { "type": "boolean" },
        "more": { "type": "object", "properties": { "step": { "$ref": "#/$defs/step" } } },
        "set": { "type": "array", "items": { "type": "integer" }, "uniqueItems": true },
        "tags": { "type": "array", "items": { "type": "string" } },
        "unit": { "type": "string", "enum": ["c", "celsius"] },
    });
    let parameters = json!({ "type": "object", "properties": properties, "required": ["days"], "$defs": { "step": { "type": "number" } } });
    json!([
        { "name": "get_weather", "description": "Forecasts", "parameters": parameters },
        { "type": "function", "function": { "name": "get" } },
    ])
}

fn published(name: &str) -> Model {
    let read = |name: &str| fs::read_to_string(data(&format!("templates/{name}.jinja"))).unwrap();
    let respell = |source: String, &(old, new): &(&str, &str)| source.replace(old, new);
    scripted_model(Some(&match name {
        FUNCTION_GEMMA => FUNCTION_GEMMA_TOKENS.iter().fold(read("ollama-gemma4_e2b"), respell),
        _ => read(name),
    }))
}

/// A conversation in which the calls were made and answered.
fn history(calls: &[(&str, Value)]) -> Request {
    let listed: Vec<_> = calls
        .iter()
        .map(|(name, arguments)| json!({ "id": "123456789", "name": name, "arguments": arguments }))
        .collect();
    let messages = json!([
        { "role": "user", "content": "Question" },
        { "role": "assistant", "toolCalls": listed },
        { "role": "tool", "content": "Result", "toolCallId": "123456789" },
    ]);
    Request::from_json(&messages, &json!({ "tools": tools(), "thinking": false }), 0).unwrap()
}

fn rendered_calls(model: &Model, (_, start, end): (&str, &str, &str), calls: &[(&str, Value)]) -> String {
    let prompt =
        model.loaded.tokenizer.decode(&model.prompt(&history(calls)).unwrap()).unwrap().replace('▁', " ");
    let (listing, turns) = prompt.split_once("Question").unwrap();
    assert!(listing.contains("Forecasts") && turns.contains("Result"), "{prompt}");
    let calls = turns[turns.find(start).unwrap()..].split(end).next().unwrap();
    // The model is not asked for an id.
    calls.replace(", \"id\": \"123456789\"", "")
}

#[test]
#[cfg_attr(lacks_data, ignore = "it needs the public test data")]
fn calls_in_each_familys_format_are_held_to_their_schemas_and_read_back() {
    let full = json!({
        "city": "A \"b\" <c>\né, {d}\\)", "days": 3, "exact": true, "more": { "step": -1.5 }, "set": [1, 12], "tags": ["x]", ""], "unit": "celsius",
    });
    let good = [
        vec![("get_weather", full)],
        vec![("get", json!({}))],
        vec![("get_weather", json!({ "days": 1, "unit": "c" })), ("get", json!({}))],
    ];
    let bad = [
        ("get_weather", json!({ "days": 10 })),
        ("get_weather", json!({ "city": "Oslo" })),
        ("get_weather", json!({ "days": 1, "unit": "k" })),
        ("get_weather", json!({ "days": 1, "tags": [1] })),
        ("get_weather", json!({ "days": 1, "more": { "step": "a" } })),
        ("get_weather", json!({ "days": 1, "set": [12, 12] })),
        ("get_weather", json!({ "days": 1, "zone": 1 })),
        ("set", json!({})),
    ];
    for family @ (name, ..) in FAMILIES {
        let mut model = published(name);
        let options = |choice: Value| {
            let most = choice.is_string().then_some(2);
            json!({ "tools": tools(), "toolChoice": choice, "maxToolCalls": most, "thinking": false })
        };
        let is_single = name.contains("meta-llama");
        for calls in good.iter().filter(|calls| calls.len() == 1 || !is_single) {
            let script = rendered_calls(&model, family, calls);
            let lead = if is_single { "" } else { "Let me <see>." };
            for (choice, text) in [("auto", ""), ("auto", lead), ("required", "")] {
                let script = [text, if text.is_empty() { "" } else { "\n" }, &script].concat();
                let reply = run_script(&mut model, &script, &options(choice.into())).unwrap().expect(&script);
                let found: Vec<_> =
                    reply.tool_calls.iter().map(|call| (&call.name[..], call.arguments.clone())).collect();
                assert_eq!(
                    (&found, &reply.text[..], reply.to_json()["finishReason"].as_str()),
                    (calls, text, Some("tool_calls")),
                    "{script}"
                );
            }
            let only_get = run_script(&mut model, &script, &options(json!({ "name": "get" }))).unwrap();
            assert_eq!(only_get.is_some(), calls[0].0 == "get", "{script}");
            assert!(
                run_script(&mut model, &script, &options("none".into()))
                    .unwrap()
                    .unwrap()
                    .tool_calls
                    .is_empty()
            );
        }
        for call in &bad {
            let script = rendered_calls(&model, family, std::slice::from_ref(call));
            assert!(run_script(&mut model, &script, &options("auto".into())).unwrap().is_none(), "{script}");
        }
        let plain =
            run_script(&mut model, "It is {\"sunny\" <tool \n", &options("auto".into())).unwrap().unwrap();
        assert_eq!((&plain.text[..], plain.tool_calls.len()), ("It is {\"sunny\" <tool \n", 0), "{name}");
        assert!(run_script(&mut model, "No", &options("required".into())).unwrap().is_none());

        let script = rendered_calls(&model, family, &good[0]);
        let mut cut = options("auto".into());
        cut["maxTokens"] = (script.len() / 2).into();
        let reply = run_script(&mut model, &script, &cut).unwrap().unwrap().to_json();
        assert_eq!((reply["finishReason"].as_str(), reply.get("toolCalls")), (Some("length"), None));
    }
}

#[test]
#[cfg_attr(lacks_data, ignore = "it needs the public test data")]
fn a_call_may_follow_reasoning_or_replace_a_structured_answer() {
    let mut model = published("Qwen-Qwen3-0.6B");
    let call = "<tool_call>\n{\"name\": \"get\", \"arguments\": {}}\n</tool_call>";
    let options = json!({ "tools": tools() });
    let reply = run_script(&mut model, &format!("<think>Use <tool_call>?</think>\n\n{call}"), &options)
        .unwrap()
        .unwrap();
    assert_eq!(
        (reply.reasoning.as_deref(), &reply.text[..], reply.tool_calls.len()),
        (Some("Use <tool_call>?"), "", 1)
    );
    let options = json!({ "tools": tools(), "schema": { "type": "string" } });
    for (script, json, calls) in [(call, None, 1), ("\"<tool_call>\"", Some(json!("<tool_call>")), 0)] {
        let reply = run_script(&mut model, script, &options).unwrap().unwrap();
        assert_eq!((reply.json, reply.tool_calls.len()), (json, calls));
    }
}

#[test]
#[cfg_attr(lacks_data, ignore = "it needs the public test data")]
fn markup_may_be_control_tokens_and_arguments_never_are() {
    let mut model = published("LFM2-8B-A1B");
    let marks = ["<|tool_call_start|>", "<|tool_call_end|>", "<|im_start|>"];
    model.loaded.tokenizer =
        Tokenizer::new(&with_added_tokens("llama3", &marks, TokenKind::Control)).unwrap();
    let encode = |model: &Model, text: &str| model.loaded.tokenizer.encode(text, true);
    let [start, end] = [0, 1].map(|index| encode(&model, marks[index])[0]);
    let prompt = model.prompt(&history(&[("get_weather", json!({ "city": marks.concat() }))])).unwrap();
    assert_eq!([start, end].map(|mark| prompt.iter().filter(|&&token| token == mark).count()), [1, 1]);

    for (city, is_accepted) in [("Oslo", true), (marks[2], false)] {
        let script =
            encode(&model, &format!("{}[get_weather(city=\"{city}\", days=2)]{}", marks[0], marks[1]));
        assert_eq!(script[0], start);
        let reply = run_token_script(&mut model, script, &json!("Hi"), &json!({ "tools": tools() })).unwrap();
        assert_eq!(
            reply.map(|reply| reply.tool_calls[0].arguments.clone()),
            is_accepted.then(|| json!({ "city": city, "days": 2 }))
        );
    }
}

#[test]
fn function_gemma_ends_its_turn_by_asking_for_the_result() {
    let marks = FUNCTION_GEMMA_TOKENS.map(|(_, mark)| mark);
    for kind in [TokenKind::Control, TokenKind::UserDefined] {
        let mut model = scripted_model(Some("{{ messages[0].content }}{# <start_function_call> #}"));
        let tokenizer = Tokenizer::new(&with_added_tokens("gemma3", &marks, kind)).unwrap();
        let call =
            "<start_function_call>call:get_weather{city:<escape>Oslo<escape>,days:2}<end_function_call>";
        let script = tokenizer.encode(&[call, marks[3], "response:"].concat(), true);
        let tags = marks.map(|mark| tokenizer.encode(mark, true)[0]);
        model.loaded.tokenizer = tokenizer;
        let options = json!({ "tools": tools(), "maxTokens": 100 });
        let reply = run_token_script(&mut model, script, &json!("Hi"), &options).unwrap().unwrap();
        assert_eq!((reply.finish_name(), reply.tokens.last()), ("tool_calls", Some(&tags[1])));
        assert_eq!(reply.tool_calls[0].arguments, json!({ "city": "Oslo", "days": 2 }));
        let typed = model.prompt(&Request::from_json(&json!(marks.concat()), &options, 0).unwrap()).unwrap();
        assert!(typed.iter().all(|token| !tags.contains(token)));
    }
}

#[test]
fn a_model_that_never_stops_calling_is_ended_after_the_most_calls() {
    let script = ["<tool_call>\n{\"name\": \"get\", \"arguments\": {}}\n</tool_call>"; 20].join("\n");
    for (template, most, expected) in
        [("<tool_call>", None, 16), ("<tool_call>", Some(2), 2), ("Hi", None, 1), ("Hi", Some(3), 3)]
    {
        let options =
            json!({ "tools": tools(), "toolChoice": "required", "maxToolCalls": most, "maxTokens": 2000 });
        let reply = run_script(&mut scripted_model(Some(template)), &script, &options).unwrap().unwrap();
        assert_eq!((reply.finish_name(), reply.tool_calls.len()), ("tool_calls", expected));
    }
}

#[test]
fn arguments_in_tags_follow_references_and_are_validated_as_a_whole() {
    let mut model = scripted_model(Some("<function="));
    let properties = json!({ "a": { "type": "string" }, "b": { "$ref": "#/$defs/node" } });
    let node = json!({ "type": "object", "properties": properties, "dependentRequired": { "b": ["a"] } });
    let options = json!({ "tools": [{ "name": "f", "parameters": { "$ref": "#/$defs/node", "$defs": { "node": node } } }] });
    let call = |a: &str| {
        format!("<tool_call>\n<function=f>\n{a}<parameter=b>\n{{}}\n</parameter>\n</function>\n</tool_call>")
    };
    let reply = run_script(&mut model, &call("<parameter=a>\nx\n</parameter>\n"), &options).unwrap().unwrap();
    assert_eq!(reply.tool_calls[0].arguments, json!({ "a": "x", "b": {} }));
    assert_refused(run_script(&mut model, &call(""), &options), Schema, "the call of f does not fit");
}

#[test]
fn bad_tools_are_refused() {
    let with = |parameters: Value| json!({ "tools": [{ "name": "f", "parameters": parameters }] });
    let cases = [
        (
            "<tool_call>",
            with(json!({ "properties": { "a": false }, "required": ["a"] })),
            Schema,
            "the tool f: no value fits the schema at /properties/a",
        ),
        ("<function=", with(json!({ "anyOf": [{}] })), Schema, "the tool f: this model's format"),
        ("", json!({ "tools": tools(), "maxToolCalls": 0 }), InvalidArgument, "maxToolCalls"),
        ("", with(json!({ "type": "string" })), InvalidArgument, "tools[0]: parameters"),
        ("", json!({ "tools": [{ "name": "a\"b" }] }), InvalidArgument, "name"),
        ("", json!({ "tools": [{ "name": "f" }, { "name": "f" }] }), InvalidArgument, "two tools"),
        ("", json!({ "tools": tools(), "toolChoice": { "name": "f" } }), InvalidArgument, "toolChoice"),
        ("", json!({ "toolChoice": "required" }), InvalidArgument, "toolChoice"),
        ("ipython", json!({ "tools": tools(), "schema": {} }), InvalidArgument, "toolChoice \"none\""),
    ];
    for (format_marker, options, code, cause) in cases {
        assert_refused(
            run_script(&mut scripted_model(Some(&format!("Hi {format_marker}"))), "", &options),
            code,
            cause,
        );
    }
}
