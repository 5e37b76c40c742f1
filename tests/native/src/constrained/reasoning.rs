//! Splitting a reply into its reasoning and its answer.

use serde_json::{Value, json};

use super::{run_script, scripted_model};

/// The reasoning and the answer, if the script is allowed.
fn split(template: &str, script: &str, options: Value) -> Option<(String, String)> {
    let reply = run_script(&mut scripted_model(Some(template)), script, &options).unwrap()?;
    Some((reply.reasoning.unwrap_or_default(), reply.text))
}

#[test]
fn reasoning_is_split_from_the_answer() {
    let cases = [
        ("", "<think>\nA <b> c.\n</think>\n\nYes <think>", "A <b> c.", "Yes <think>"),
        ("", "\n<think>\n\n</think>Yes", "", "Yes"),
        ("", "<thin> and </think>", "", "<thin> and </think>"),
        ("", " <thin", "", " <thin"),
        ("", "<think>Cut </thin", "Cut </thin", ""),
        ("{# </think> #}<think>\n", "A\n</think>\nYes", "A", "Yes"),
        ("{# [/THINK] #}", "[THINK]A[/THINK]Yes", "A", "Yes"),
        ("{# <channel|> #}", "<|channel>thought\nA\n<channel|>Yes", "A", "Yes"),
    ];
    for (end, script, reasoning, text) in cases {
        // A chat's reply loses the space that SentencePiece starts with.
        let expected = (reasoning.into(), text.trim_start().into());
        assert_eq!(split(&format!("Hi{end}"), script, json!({})), Some(expected), "{script}");
    }
}

#[test]
fn granites_answer_loses_its_tags() {
    let template = "Hi{% if thinking %}<think></think> and <response></response>.{% endif %}";
    let cases = [
        ("<think>A</think>\n<response>\nYes </b>\n</response>", true, "Yes </b>"),
        ("<think>A</think><response>Cut </resp", true, "Cut </resp"),
        ("<think>A</think><resp", true, "<resp"),
        ("<think>A</think><response>Yes</response>", false, "<response>Yes</response>"),
    ];
    for (script, thinking, text) in cases {
        assert_eq!(split(template, script, json!({ "thinking": thinking })), Some(("A".into(), text.into())));
    }
}

#[test]
fn a_schema_starts_after_the_reasoning() {
    let reasons = "Hi{# </think> #}";
    let plain = "Hi";
    let schema = json!({ "type": "string" });
    let both = Some(("So {".into(), "\"</think>\"".into()));
    assert_eq!(split(reasons, "<think>So {</think>\n\n\"</think>\"", json!({ "schema": schema })), both);
    assert_eq!(split("Hi<think>", "So {</think>\"</think>\"", json!({ "schema": schema })), both);
    assert_eq!(split(reasons, "\"a\"", json!({ "schema": schema })), Some(("".into(), "\"a\"".into())));
    assert_eq!(
        split(plain, "<think>a", json!({ "regex": "<think>a" })),
        Some(("".into(), "<think>a".into()))
    );
    let refused = [
        (reasons, "<think>So</think>a", None),
        (reasons, "<think>So", None),
        (plain, "<think></think>\"\"", None),
        (reasons, "<think></think>\"\"", Some(false)),
    ];
    for (template, script, thinking) in refused {
        assert_eq!(
            split(template, script, json!({ "schema": schema, "thinking": thinking })),
            None,
            "{script}"
        );
    }
}
