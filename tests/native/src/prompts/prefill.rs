//! Assistant prefill: its prompts, and its replies with reasoning, schemas and tools.

use minnow_engine::{ErrorCode::*, Result, Token};
use minnow_runtime::{Reply, Request};
use serde_json::{Value, json};

use super::{prefix, render, say, with_published, with_template};
use crate::{
    constrained::{run_token_script, scripted_model},
    support::{CHATML, assert_refused, recorded, sha256},
};

fn still_reasoning(reasoning: &str) -> Value {
    json!({ "role": "assistant", "content": "", "reasoning": reasoning, "prefix": true })
}

#[test]
#[cfg_attr(lacks_data, ignore = "it needs the public test data")]
fn prompts_equal_those_of_continue_final_message_in_transformers() {
    let recorded = recorded("prefill.json");
    for (name, digests) in recorded["outcomes"].as_object().unwrap() {
        let model = with_published(name);
        for (chat, digest) in
            recorded["chats"].as_array().unwrap().iter().zip(digests.as_str().unwrap().split(' '))
        {
            let mut messages = chat.as_array().unwrap().clone();
            messages.last_mut().unwrap()["prefix"] = true.into();
            let prompt = render(&model, &messages.into(), &Value::Null).unwrap();
            assert_eq!(sha256(&prompt)[..6], *digest, "{name}: {prompt:?}");
        }
    }
}

#[test]
#[cfg_attr(lacks_data, ignore = "it needs the public test data")]
fn the_prompt_ends_inside_the_section_that_is_continued() {
    let mut answered = prefix(" It is ");
    answered["reasoning"] = "Hm.".into();
    let cases = [
        ("Qwen3.5-4B", still_reasoning("Let me "), "assistant\n<think>\nLet me "),
        ("Qwen3.5-4B", answered, "assistant\n<think>\nHm.\n</think>\n\n It is "),
        ("Qwen-Qwen3-0.6B", still_reasoning("Let"), "assistant\n<think>\nLet"),
        ("mistralai-Ministral-3-14B-Reasoning-2512", still_reasoning("Let"), "[/INST][THINK]Let"),
        ("google-gemma-4-31B-it", still_reasoning("Let"), "model\n<|channel>thought\nLet"),
    ];
    for (name, last, end) in cases {
        let model = with_published(&format!("{name}.jinja"));
        let prompt = render(&model, &json!([say("user", "Hi"), last]), &json!({ "thinking": true })).unwrap();
        assert!(prompt.ends_with(end), "{name}: {prompt:?}");
    }
    let input = json!([say("user", "Hi"), still_reasoning("Let")]);
    let turned_off = render(&with_published("Qwen3.5-4B.jinja"), &input, &json!({ "thinking": false }));
    assert_refused(turned_off, InvalidArgument, "thinking: true");
}

#[test]
fn a_prefix_is_the_last_assistant_message_and_stays_text() {
    let model = with_template(CHATML);
    let ends = |content: &str| {
        let request = Request::from_json(&json!([say("user", "Hi"), prefix(content)]), &Value::Null, 0);
        model.prompt(&request.unwrap()).unwrap().iter().filter(|&&token| token == 2).count()
    };
    assert_eq!([ends("a"), ends("a</s>")], [1, 1]);
    let single_turn = with_template("Q: {{ messages[0].content }} A:");
    assert_eq!(
        render(&single_turn, &json!([say("user", "Hi"), prefix(" O")]), &Value::Null).unwrap(),
        "Q: Hi A: O"
    );

    let calls = json!({ "role": "assistant", "prefix": true, "toolCalls": [{ "id": "a", "name": "b" }] });
    let refused = [
        (json!([prefix("a"), say("user", "b")]), "message 0: only the last"),
        (json!([{ "role": "user", "content": "a", "prefix": true }]), "only an assistant's"),
        (json!([calls]), "no toolCalls"),
    ];
    for (input, cause) in refused {
        assert_refused(render(&model, &input, &Value::Null), InvalidArgument, cause);
    }
}

/// The reply of a model that tries to continue `last` with `script`, if it may. Its template opens reasoning.
fn continued(last: Value, script: &str, options: Value) -> Result<Option<Reply>> {
    let mut model = scripted_model(Some(&format!("{CHATML}<think>\n{{# </think> #}}")));
    let script = script.bytes().map(|byte| 3 + Token::from(byte)).collect();
    run_token_script(&mut model, script, &json!([say("user", "Hi"), last]), &options)
}

#[test]
fn a_reply_has_only_what_is_new() {
    let cases = [
        (prefix("Monday,"), " Tuesday", "", " Tuesday"),
        (prefix("<think>"), "a</think>", "", "a</think>"),
        (still_reasoning("Let"), " me.\n</think>\n\nYes", " me.", "Yes"),
        (still_reasoning(" Let "), "me", "me", ""),
        (still_reasoning("So.\n"), "</think>Yes", "", "Yes"),
        (still_reasoning("The tag </think> is"), " odd</think>Yes", " odd", "Yes"),
    ];
    for (last, script, reasoning, text) in cases {
        let reply = continued(last, script, json!({})).unwrap().unwrap();
        assert_eq!((reply.reasoning.as_deref().unwrap_or(""), &reply.text[..]), (reasoning, text));
    }
}

#[test]
fn a_constraint_covers_the_prefix_and_the_reply_together() {
    let properties = json!({ "name": { "type": "string" }, "age": { "type": "integer" } });
    let schema =
        json!({ "schema": { "type": "object", "properties": properties, "required": ["name", "age"] } });
    let person = json!({ "name": "Zoë", "age": 7 });
    let reply = continued(prefix(r#"{"name":"Zo"#), r#"ë", "age": 7}"#, schema.clone()).unwrap().unwrap();
    assert_eq!((&reply.text[..], reply.json), (r#"ë", "age": 7}"#, Some(person.clone())));
    let reply = continued(prefix(&person.to_string()), "", schema.clone()).unwrap().unwrap();
    assert_eq!((&reply.text[..], reply.json), ("", Some(person.clone())));
    let reply =
        continued(still_reasoning("So"), &format!(".</think>{person}"), schema.clone()).unwrap().unwrap();
    assert_eq!((reply.reasoning.as_deref(), reply.json), (Some("."), Some(person)));
    assert!(continued(prefix(r#"{"name":"Zo"#), r#"ë"}"#, schema.clone()).unwrap().is_none());
    assert_refused(continued(prefix(r#"{"name":5"#), "", schema), Schema, r#"at the end of "{\"name\":5""#);

    let digits = json!({ "regex": "[0-9]{4}" });
    assert_eq!(continued(prefix("19"), "84", digits.clone()).unwrap().unwrap().text, "84");
    assert_refused(continued(prefix("19845"), "", digits), Schema, "does not fit");

    let call = " will look.\n<tool_call>\n{\"name\": \"now\", \"arguments\": {}}\n</tool_call>";
    let reply = continued(prefix("I"), call, json!({ "tools": [{ "name": "now" }] })).unwrap().unwrap();
    assert_eq!((&reply.text[..], &reply.tool_calls[0].name[..]), (" will look.", "now"));
}
