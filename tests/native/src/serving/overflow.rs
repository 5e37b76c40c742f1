//! Context overflow: trimming the history of a conversation that no longer fits.

use minnow_engine::ErrorCode::ContextOverflow;
use serde_json::{Value, json};

use crate::support::{assert_refused, generate, load, tiny_file};

#[test]
fn a_long_conversation_loses_whole_turns_and_keeps_its_system_message() {
    let mut model = load(&[&tiny_file()], json!({ "contextLength": 400 })).unwrap();
    let message = |role: &str, content: &str| json!({ "role": role, "content": content });
    let options = json!({ "maxTokens": 20, "temperature": 0, "ignoreEos": true, "overflow": "drop-oldest" });
    let mut messages = vec![message("system", "Be brief.")];
    let mut drops = 0;
    for turn in 0..30 {
        messages.push(message("user", &format!("Question {turn}")));
        let reply = generate(&mut model, messages.clone().into(), options.clone()).unwrap();
        assert_eq!(reply.tokens.len(), 20);
        if reply.dropped_messages > 0 {
            messages.drain(1..1 + reply.dropped_messages);
            assert_eq!(messages[1]["role"], "user");
            let strict = json!({ "maxTokens": 20, "temperature": 0, "ignoreEos": true });
            let same = generate(&mut model, messages.clone().into(), strict).unwrap();
            assert_eq!((same.prompt_tokens, same.tokens), (reply.prompt_tokens, reply.tokens));
            drops += 1;
        }
        messages.push(message("assistant", "Yes."));
    }
    // Each drop frees room for several turns.
    assert!((2..10).contains(&drops), "{drops}");

    let long: Value = vec![message("user", &"a".repeat(150)); 3].into();
    assert_refused(generate(&mut model, long, Value::Null), ContextOverflow, "context of 400");
    messages.push(message("user", &"a".repeat(400)));
    assert_refused(generate(&mut model, messages.into(), options), ContextOverflow, "context of 400");
}
