//! Ordinary histories on every published chat template.

use minnow_engine::{ErrorCode::Template, random::Random};
use minnow_runtime::Conversation;
use serde_json::{Value, json};

use super::{prefix, render, say, with_published, with_template};
use crate::{
    chat::NOW,
    support::{assert_refused, recorded},
};

/// A letter for each message: `s`ystem, `d`eveloper, `u`ser, `a`ssistant, an `e`mpty reply, a `p`refix, and
/// one `c`all or `C` for two with text and reasoning, each with its results. Every text is different.
fn history(shape: &str) -> Vec<Value> {
    let mut messages = Vec::new();
    for (index, letter) in shape.chars().enumerate() {
        let text = format!("Text {index}.");
        let ids: Vec<_> =
            (0..1 + usize::from(letter == 'C')).map(|call| format!("call_{index}_{call}")).collect();
        let calls =
            ids.iter().map(|id| json!({ "id": id, "name": "tide", "arguments": { "port": "Brest" } }));
        let calls: Vec<_> = calls.collect();
        messages.push(match letter {
            's' => say("system", &text),
            'd' => say("developer", &text),
            'u' => say("user", &text),
            'a' => say("assistant", &text),
            'e' => say("assistant", ""),
            'p' => prefix(&text),
            'c' => json!({ "role": "assistant", "toolCalls": calls }),
            _ => json!({ "role": "assistant", "content": "So.", "reasoning": "Hm.", "toolCalls": calls }),
        });
        let results =
            ids.iter().map(|id| json!({ "role": "tool", "content": format!("Of {id}."), "toolCallId": id }));
        messages.extend(results.filter(|_| matches!(letter, 'c' | 'C')));
    }
    messages
}

fn has_every_text(prompt: &str, messages: &[Value]) -> bool {
    // Many templates leave out the text that comes before a call.
    let mut texts = messages.iter().filter(|message| message["toolCalls"].is_null());
    texts.all(|message| prompt.contains(message["content"].as_str().unwrap()))
}

#[test]
#[cfg_attr(lacks_data, ignore = "it needs the public test data")]
fn every_template_shows_every_message_and_one_that_needs_no_repair_gets_none() {
    let mut random = Random::new(1);
    let mut shapes: Vec<_> =
        "u su du ssu sdu uu suu uaau au sau s ua sua uasu usu uaus ueu sup p uap uc suC ucu uCau"
            .split(' ')
            .map(String::from)
            .collect();
    shapes.extend((0..12).map(|_| (0..6).map(|_| b"sduuuaae"[random.below(8)] as char).collect::<String>()));
    let mut wrong = Vec::new();
    let [mut unchanged, mut repaired] = [0; 2];
    for name in recorded("templates.json")["outcomes"].as_object().unwrap().keys() {
        let model = with_published(name);
        for shape in &shapes {
            let messages = history(shape);
            let tide = json!({ "name": "tide", "parameters": { "type": "object", "properties": {} } });
            let tools = shape.contains(['c', 'C']).then_some([tide]);
            let found = render(&model, &json!(messages), &json!({ "tools": tools }));
            if !found.as_ref().is_ok_and(|prompt| has_every_text(prompt, &messages)) {
                wrong.push(format!("{name}, {shape}: {found:?}"));
            }
            if tools.is_some() || shape.contains('p') {
                continue;
            }
            let conversation = Conversation { messages: &messages, unix_ms: NOW, ..Default::default() };
            match model.loaded.template.as_ref().unwrap().render(&conversation, ["<s>", "</s>"]) {
                Ok(direct) if has_every_text(&direct, &messages) => {
                    assert_eq!(found.unwrap(), direct, "{name}, {shape}");
                    unchanged += 1;
                }
                _ => repaired += 1,
            }
        }
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
    assert!(unchanged > 500 && repaired > 100, "{unchanged} and {repaired}");
}

#[test]
#[cfg_attr(lacks_data, ignore = "it needs the public test data")]
fn a_repair_gives_the_prompt_of_the_nearest_history_that_the_template_takes() {
    let both = "Text 0.\n\nText 1.";
    let cases = [
        ("google-gemma-2-2b-it", "su", json!([say("user", both)])),
        ("google-gemma-2-2b-it", "uu", json!([say("user", both)])),
        ("trl-gemma3", "au", json!([say("user", ""), say("assistant", "Text 0."), say("user", "Text 1.")])),
        ("Qwen3.5-4B", "du", json!(history("su"))),
        ("Qwen3.5-4B", "sdu", json!([say("system", both), say("user", "Text 2.")])),
        ("Qwen3.5-4B", "uasu", json!(history("uauu"))),
        // These two raise no error, but would leave a message out.
        ("microsoft-Phi-3.5-mini-instruct", "du", json!(history("su"))),
        (
            "deepseek-ai-DeepSeek-R1-Distill-Llama-8B",
            "ssu",
            json!([say("system", both), say("user", "Text 2.")]),
        ),
    ];
    for (name, shape, nearest) in cases {
        let model = with_published(&format!("{name}.jinja"));
        let [found, expected] =
            [json!(history(shape)), nearest].map(|it| render(&model, &it, &Value::Null).unwrap());
        assert_eq!(found, expected, "{name}, {shape}");
    }
}

#[test]
fn a_template_may_edit_a_system_message_and_fail_for_its_own_reasons() {
    let editing =
        with_template("{% for m in messages %}{{ m.role }}:{{ m.content.replace('Text', '') }}{% endfor %}");
    assert_eq!(
        render(&editing, &json!(history("sdu")), &Value::Null).unwrap(),
        "system: 0.developer: 1.user: 2."
    );
    let failing = with_template("{{ raise_exception(messages | length ~ ' messages') }}");
    assert_refused(render(&failing, &json!(history("ssu")), &Value::Null), Template, "3 messages");
}

#[test]
fn no_template_sees_an_id_or_metadata() {
    let model = with_template("{{ messages | tojson }}");
    let message = json!({ "role": "user", "content": "Hi", "id": "m1", "metadata": { "secret": [1] } });
    let prompt = render(&model, &json!([message]), &Value::Null).unwrap();
    assert_eq!(prompt, r#"[{"role": "user", "content": "Hi"}]"#);
}
