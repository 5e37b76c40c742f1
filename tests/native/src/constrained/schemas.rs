//! Structured output: the JSON Schema Test Suite, regular expressions and Lark grammars.

use std::{fs, io::Write};

use minnow_engine::{ErrorCode::*, generation::FinishReason};
use serde_json::{Value, json};

use super::{run_script, scripted_model};
use crate::support::{assert_refused, data};

fn keywords<'a>(schema: &'a Value, found: &mut Vec<&'a str>) {
    for (key, value) in schema.as_object().into_iter().flatten() {
        found.push(key);
        keywords(value, found);
    }
    schema.as_array().into_iter().flatten().for_each(|item| keywords(item, found));
}

#[test]
#[cfg_attr(lacks_data, ignore = "it needs the public test data")]
fn each_schema_of_the_test_suite_is_refused_by_keyword_or_accepts_no_invalid_instance() {
    let folder = data("json-schema");
    let mut model = scripted_model(None);
    let mut failures = Vec::new();
    let [mut enforced, mut refused, mut impossible, mut invalid, mut valid, mut accepted] = [0; 6];
    for file in fs::read_dir(folder).unwrap() {
        let groups: Vec<Value> = serde_json::from_slice(&fs::read(file.unwrap().path()).unwrap()).unwrap();
        for group in groups {
            let options = json!({ "schema": group["schema"] });
            let tests = group["tests"].as_array().unwrap();
            if let Err(error) = run_script(&mut model, "", &options) {
                let mut used_keywords = Vec::new();
                keywords(&group["schema"], &mut used_keywords);
                let words: Vec<_> =
                    error.message.split(|letter: char| !letter.is_alphanumeric() && letter != '$').collect();
                let is_impossible = error.message.contains("no value fits")
                    && tests.iter().all(|test| test["valid"] == false);
                if error.code != Schema
                    || !(is_impossible
                        || used_keywords.iter().any(|keyword| keyword.len() > 1 && words.contains(keyword)))
                {
                    failures.push(format!("{}: {error}", group["schema"]));
                }
                *if is_impossible { &mut impossible } else { &mut refused } += 1;
                continue;
            }
            enforced += 1;
            for test in tests {
                let reply = run_script(&mut model, &test["data"].to_string(), &options);
                let json = reply.unwrap_or_else(|error| panic!("{options}: {error}")).map(|reply| reply.json);
                assert!(json.iter().all(|json| json.as_ref() == Some(&test["data"])));
                match (test["valid"] == true, json.is_some()) {
                    (false, true) => failures.push(format!("{} accepts {}", group["schema"], test["data"])),
                    (false, false) => invalid += 1,
                    (true, is_accepted) => {
                        valid += 1;
                        accepted += usize::from(is_accepted);
                    }
                }
            }
        }
    }
    let summary = format!(
        "{enforced} schemas enforced, {refused} refused by name, {impossible} refused as impossible; {invalid} invalid \
         instances rejected, and {accepted} of {valid} valid ones accepted"
    );
    writeln!(std::io::stderr(), "{summary}").unwrap();
    assert!(failures.is_empty(), "{}", failures.join("\n"));
    assert!(enforced > 150 && 10 * accepted > 8 * valid, "{summary}");
}

#[test]
fn a_reply_that_is_cut_short_has_no_json() {
    let mut model = scripted_model(None);
    let schema = json!({ "type": "integer" });
    let whole = run_script(&mut model, "123", &json!({ "schema": schema })).unwrap().unwrap();
    assert_eq!(
        (whole.json.clone(), whole.to_json()["finishReason"].as_str()),
        (Some(json!(123)), Some("stop"))
    );
    for (options, reason) in [
        (json!({ "maxTokens": 2 }), FinishReason::Length),
        (json!({ "maxTokens": 9, "stop": "3" }), FinishReason::Stop),
    ] {
        let options = json!({ "schema": schema, "maxTokens": options["maxTokens"], "stop": options["stop"] });
        let cut = run_script(&mut model, "123", &options).unwrap().unwrap();
        assert_eq!((&cut.text[..], cut.finish_reason, cut.json), ("12", reason, None));
    }
}

#[test]
fn regular_expressions_and_grammars_constrain_the_whole_answer() {
    let mut model = scripted_model(None);
    let date = json!({ "regex": r" ?\d{4}/\d\d" });
    let nested = json!({ "grammar": "start: \"(\" start* \")\" | /é+/" });
    let cases = [
        (&date, " 2026/12", true),
        (&date, "2026/1", false),
        (&date, "2026/123", false),
        (&nested, "(()(éé))", true),
        (&nested, "(()", false),
    ];
    for (options, text, is_accepted) in cases {
        assert_eq!(
            run_script(&mut model, text, options).unwrap().map(|reply| reply.text),
            is_accepted.then(|| text.into())
        );
    }
}

#[test]
fn the_longest_chains_of_references_do_not_overflow_the_stack() {
    let mut model = scripted_model(None);
    let rules = |count: usize| {
        let chain: String = (0..count).map(|index| format!("T{index}:T{}\n", index + 1)).collect();
        json!({ "grammar": format!("start: T0\n{chain}T{count}: \"a\"") })
    };
    assert!(run_script(&mut model, "a", &rules(18_000)).unwrap().is_some());
    assert_refused(run_script(&mut model, "a", &rules(50_000)), Schema, "256 KiB");
    let link = |index: usize| {
        (index.to_string(), json!({ "type": "null", "$ref": format!("#/$defs/{}", index + 1) }))
    };
    let links: Value = (0..4500).map(link).chain([("4500".into(), json!({}))]).collect();
    let outcome =
        run_script(&mut model, "null", &json!({ "schema": { "$ref": "#/$defs/0", "$defs": links } }));
    assert!(outcome.map_or_else(|error| error.code == Schema, |reply| reply.is_some()));
}

#[test]
fn what_cannot_be_enforced_is_refused() {
    let mut model = scripted_model(None);
    let cases = [
        (
            json!({ "schema": { "uniqueItems": true, "x-guidance": { "lenient": true } } }),
            Schema,
            "uniqueItems",
        ),
        (json!({ "schema": { "properties": { "enum": { "minProperties": 2 } } } }), Schema, "minProperties"),
        (json!({ "schema": { "type": "string", "format": "colour" } }), Schema, "colour"),
        (json!({ "regex": "(a" }), Schema, "unclosed group"),
        (json!({ "grammar": "start: missing" }), Schema, "missing"),
        (json!({ "regex": "a", "logitBias": { "100": "-Infinity" } }), Schema, "no token that fits"),
        (json!({ "schema": "object" }), InvalidArgument, "a JSON Schema"),
        (json!({ "schema": {}, "regex": "a" }), InvalidArgument, "only one"),
        (json!({ "schema": {}, "ignoreEos": true }), InvalidArgument, "ignoreEos"),
    ];
    for (options, code, cause) in cases {
        assert_refused(run_script(&mut model, "a", &options), code, cause);
    }
}
