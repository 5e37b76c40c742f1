//! Structured output: the JSON Schema Test Suite, regular expressions and Lark grammars.

use std::{fs, io::Write};

use minnow_engine::{
    ErrorCode::*,
    generation::{Constraint, FinishReason},
};
use minnow_native::grammars::LocalCompiler;
use serde_json::{Value, json};

use super::{run_script, scripted_model};
use crate::support::{assert_refused, data};

/// Each group of the JSON Schema Test Suite, with the name of its file.
fn test_suite() -> Vec<(String, Value)> {
    let groups = |file: std::io::Result<fs::DirEntry>| {
        let file = file.unwrap();
        let groups: Vec<Value> = serde_json::from_slice(&fs::read(file.path()).unwrap()).unwrap();
        groups.into_iter().map(move |group| (file.file_name().into_string().unwrap(), group))
    };
    fs::read_dir(data("json-schema")).unwrap().flat_map(groups).collect()
}

#[test]
#[cfg_attr(lacks_data, ignore = "it needs the public test data")]
fn the_test_suites_instances_are_judged_as_it_says_and_no_invalid_one_is_generated() {
    let mut model = scripted_model(None);
    let compiler = LocalCompiler::default();
    let mut failures = Vec::new();
    let [mut enforced, mut refused, mut impossible, mut invalid, mut valid, mut writable] = [0; 6];
    for (file, group) in test_suite() {
        let (schema, tests) = (&group["schema"], group["tests"].as_array().unwrap());
        let grammar = json!({ "frame": "start: \"a\"\n", "schemas": [{ "schema": schema }] }).to_string();
        let mut grammar = match compiler.compile_grammar(&grammar, &|| model.grammar_vocabulary()) {
            Ok(grammar) => grammar,
            Err(error) => {
                let is_impossible = error.message.contains("no value fits")
                    && tests.iter().all(|test| test["valid"] == false);
                let names_reference =
                    ["\"$ref\"", "\"$dynamicRef\""].iter().any(|it| error.message.contains(it));
                if error.code != Schema || !(is_impossible || names_reference) {
                    failures.push(format!("{schema}: {error}"));
                }
                *if is_impossible { &mut impossible } else { &mut refused } += 1;
                continue;
            }
        };
        enforced += 1;
        // The suite takes `format` as an annotation, and the other file needs a remote meta-schema.
        let is_stricter = ["format.json", "vocabulary.json"].contains(&&file[..]);
        for test in tests {
            let (text, is_valid) = (test["data"].to_string(), test["valid"] == true);
            if grammar.validate_json(0, &text).is_ok() != is_valid && !(is_stricter && is_valid) {
                failures.push(format!("{schema} misjudges {text}"));
            }
            let json = match run_script(&mut model, &text, &json!({ "schema": schema })) {
                Err(error) if error.message.contains("does not fit its schema") => None,
                reply => reply.unwrap_or_else(|error| panic!("{schema}: {error}")).map(|reply| reply.json),
            };
            assert!(json.iter().all(|json| json.as_ref() == Some(&test["data"])));
            failures.extend((json.is_some() && !is_valid).then(|| format!("{schema} accepts {text}")));
            *if is_valid { &mut valid } else { &mut invalid } += 1;
            writable += usize::from(json.is_some());
        }
    }
    let summary = format!(
        "{enforced} schemas enforced, {refused} refused for a reference, {impossible} refused as impossible; {invalid} \
         invalid instances rejected, and {writable} of {valid} valid ones can be generated"
    );
    writeln!(std::io::stderr(), "{summary}").unwrap();
    assert!(failures.is_empty(), "{}", failures.join("\n"));
    assert!(enforced > 320 && 10 * writable > 8 * valid, "{summary}");
}

#[test]
fn a_key_or_a_member_of_a_set_cannot_be_repeated() {
    let mut model = scripted_model(None);
    let set = |items: Value| json!({ "type": "array", "items": items, "uniqueItems": true });
    let nested = json!({ "properties": { "list": { "type": "array" }, "set": set(json!({})) } });
    let cases = [
        (set(json!({ "type": "string" })), r#"["a", "a\"", "ab"]"#, r#"["a", "b", "a"]"#),
        (set(json!({ "type": "integer" })), "[1,12,2]", "[1,12,1]"),
        (set(json!({ "enum": ["ab", "ac"] })), r#"["ac","ab"]"#, r#"["ac","ab","ac"]"#),
        (set(json!({})), r#"[[1],[1,1],{"a":1}]"#, "[[1],[1]]"),
        (json!({ "type": "object" }), r#"{"a":"a","b":{"a":1}}"#, r#"{"a":1,"b":2,"a":3}"#),
        (nested, r#"{"list":[1,1],"set":[1]}"#, r#"{"list":[1],"set":[1,1]}"#),
    ];
    for (schema, allowed, banned) in cases {
        let options = json!({ "schema": schema });
        assert!(run_script(&mut model, allowed, &options).unwrap().is_some(), "{allowed}");
        // The mask turns the reply aside. It does not get as far as failing validation.
        assert!(run_script(&mut model, banned, &options).unwrap().is_none(), "{banned}");
    }
}

#[test]
fn patterns_match_as_another_engine_says() {
    let model = scripted_model(None);
    let compiler = LocalCompiler::default();
    let patterns = [
        r"^(a|ab)*c?$",
        r"(?i)a[^b]{2,3}$",
        r"^(?=.*c)(?!ab).+",
        r"(?<!a)b\b",
        r"^((?!bc).)*$",
        r"(^| )[[:upper:]\d]+?( |$)",
        r"^(a*)*b{2}|\p{Lu}\x{31}",
    ];
    let mut random = minnow_engine::random::Random::new(1);
    for pattern in patterns {
        let grammar = json!({ "frame": "start: \"a\"\n", "schemas": [{ "schema": { "pattern": pattern } }] });
        let mut grammar =
            compiler.compile_grammar(&grammar.to_string(), &|| model.grammar_vocabulary()).unwrap();
        let other = fancy_regex::Regex::new(pattern).unwrap();
        for length in (0..6).cycle().take(600) {
            let text: String = (0..length).map(|_| ['a', 'b', 'c', 'A', '1', ' '][random.below(6)]).collect();
            let is_valid = grammar.validate_json(0, &json!(text).to_string()).is_ok();
            assert_eq!(is_valid, other.is_match(&text).unwrap(), "{pattern} on {text:?}");
        }
    }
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
        (json!({ "schema": { "items": { "pattern": r"(a)\1" } } }), Schema, "at /items cannot be enforced"),
        (json!({ "schema": { "pattern": r"\p{L}".repeat(1000) } }), Schema, "too many characters"),
        (json!({ "schema": { "$ref": "https://example.org/a" } }), Schema, "not in this schema"),
        (json!({ "schema": { "$ref": "#" } }), Schema, "leads back to itself"),
        (
            json!({ "schema": { "properties": { "a/b": { "type": "word" } } } }),
            Schema,
            "at /properties/a~1b must",
        ),
        (
            json!({ "schema": { "type": "array", "minItems": 1, "items": { "not": {} } } }),
            Schema,
            "no value fits the schema at /items",
        ),
        (json!({ "schema": {}, "showSchema": "no" }), InvalidArgument, "showSchema"),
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
