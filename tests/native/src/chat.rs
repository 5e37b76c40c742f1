//! Chat templates: agreement with transformers' Jinja, resource limits, and protection against special-token
//! injection.

use std::fs;

use minnow_engine::{
    ErrorCode, Result, Token,
    random::Random,
    tokenizer::{TokenKind, Tokenizer},
};
use minnow_runtime::{ChatTemplate, Conversation};
use serde_json::{Value, json};

use crate::{
    support::{assert_refused, data, recorded, sha256},
    tokenizers::tokenizer,
    vocabularies::{small_vocabulary, with_added_tokens},
};

/// 2024-02-29 13:05:09 UTC.
pub const NOW: f64 = 1_709_211_909_000.0;
const BOS_EOS: [&str; 2] = ["<s>", "</s>"];

fn plain(messages: &[Value]) -> Conversation<'_> {
    Conversation { messages, unix_ms: NOW, ..Default::default() }
}

fn render(source: &str) -> Result<String> {
    ChatTemplate::new(source)?.render(&plain(&[json!({ "role": "user", "content": "Hi" })]), BOS_EOS)
}

fn published(name: &str) -> ChatTemplate {
    ChatTemplate::new(&fs::read_to_string(data(&format!("templates/{name}"))).unwrap()).unwrap()
}

#[test]
fn the_name_of_llama_cpps_rwkv_template_stands_for_that_template() {
    assert_eq!(render("rwkv-world").unwrap(), "User: Hi\n\nAssistant:");
}

#[test]
#[cfg_attr(lacks_data, ignore = "it needs the public test data")]
fn published_templates_render_and_fail_as_in_transformers() {
    let recorded = recorded("templates.json");
    let list =
        |key: &str| recorded[key].as_array().unwrap().iter().map(|list| list.as_array().map(Vec::as_slice));
    let mut cases = Vec::new();
    for (messages, tools) in
        list("chats").flat_map(|chat| list("tools").map(move |tools| (chat.unwrap(), tools)))
    {
        cases.extend([None, Some(true), Some(false)].map(|thinking| Conversation {
            tools,
            thinking,
            ..plain(messages)
        }));
    }
    for (name, outcomes) in recorded["outcomes"].as_object().unwrap() {
        let template = published(name);
        let outcomes: Vec<_> = outcomes.as_str().unwrap().split(' ').collect();
        assert_eq!(outcomes.len(), cases.len());
        for (index, (case, expected)) in cases.iter().zip(outcomes).enumerate() {
            let result = template.render(case, BOS_EOS);
            let found = match &result {
                Ok(text) => sha256(text)[..6].to_owned(),
                // Python words its own errors differently, but a message that the template raises must match.
                Err(error) if expected == "-" && error.code == ErrorCode::Template => "-".into(),
                Err(error) => format!("!{}", &sha256(error.message.split_once(": ").unwrap().1)[..6]),
            };
            assert_eq!(found, expected, "{name}, case {index}: {result:?}");
        }
    }
}

#[test]
fn snippets_render_as_in_python_jinja() {
    let mut wrong = Vec::new();
    for (source, expected) in recorded("templates.json")["snippets"].as_object().unwrap() {
        let found = render(&source.replace('␤', "\n").replace('␍', "\r"));
        if found.as_deref().ok() != expected.as_str() {
            wrong.push(format!("{source}\n   gave {found:?}\n   not {expected}"));
        }
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

#[test]
fn errors_give_their_line() {
    let cause = "line 3: roles must alternate";
    assert_refused(
        render("a\n{# b #}\n{{ raise_exception('roles must alternate') }}"),
        ErrorCode::Template,
        cause,
    );
    assert_refused(render("a\n{% if %}"), ErrorCode::Template, "line 2: expected an expression");
}

#[test]
fn a_template_that_exceeds_a_resource_limit_is_refused() {
    let repeating = |start: &str, turns: u32, step: &str, end: &str| {
        format!(
            "{{% set n = namespace(a={start}) %}}{{% for _ in range({turns}) %}}{{% set n.a = {step} %}}{{% endfor %}}{end}"
        )
    };
    let costly = [
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}".into(),
        "{{ 'a' * 10**9 }}".into(),
        "{{ [0] * 10**9 }}".into(),
        "{{ [[[0]]] | tojson(indent=10**9) }}".into(),
        "{{ ('a' * 10**5).replace('', 'b' * 10**5) }}".into(),
        "{{ ('a' * 10**6).strip('b' * 10**6 + 'a') }}".into(),
        "{% macro f(n) %}{{ f(n - 1) ~ f(n - 1) if n }}{% endmacro %}{{ f(60) }}".into(),
        repeating("'a'", 64, "n.a ~ n.a", ""),
        repeating("[0]", 64, "n.a + n.a", ""),
        // It is small, but has 2^64 leaves.
        repeating("0", 64, "[n.a, n.a]", "{{ n.a }}"),
        repeating("0", 64, "[n.a, n.a]", "{{ n.a == n.a[:] }}"),
    ];
    for source in costly {
        assert_refused(render(&source), ErrorCode::Template, "too long or used too much memory");
    }
    let deep = [
        "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}".into(),
        "{% macro f(a=f()) %}{% endmacro %}{{ f() }}".into(),
        repeating("0", 99_999, "[n.a]", ""),
        repeating("0", 99_999, "[n.a].count", ""),
        "{% if 1 %}".repeat(50_000),
        format!("{{% set {}", "(".repeat(50_000) + &")".repeat(50_000) + "%}"),
        format!("{{{{ {}1{} }}}}", "[(".repeat(50_000), ")]".repeat(50_000)),
    ];
    let chains =
        ["not ", "-", "1 if ", "1 if 1 else "].map(|link| format!("{{{{ {}1 }}}}", link.repeat(30_000)));
    for source in deep.into_iter().chain(chains) {
        assert_refused(render(&source), ErrorCode::Template, "too deep");
    }
    assert_refused(render(&"a".repeat(600_000)), ErrorCode::Template, "limit of 512 KiB");
    assert_eq!(render(&format!("{{{{ 0{} }}}}", " + 1 | abs".repeat(50_000))).unwrap(), "50000");
}

#[test]
#[cfg_attr(lacks_data, ignore = "it needs the public test data")]
fn a_long_conversation_is_within_the_limits() {
    let content = "A line of about forty letters, or near.\n".repeat(25);
    let messages: Vec<_> = (0..1001)
        .map(|turn| json!({ "role": (["user", "assistant"][turn % 2]), "content": content }))
        .collect();
    // Of the published templates, these do the most for each message.
    for name in ["google-gemma-4-31B-it.jinja", "openai-gpt-oss-120b.jinja", "Qwen3.5-4B.jinja"] {
        let template = published(name);
        assert!(template.render(&plain(&messages), BOS_EOS).unwrap().len() > 1_000_000);
    }
}

const TAGS: [&str; 12] = [
    "<tool_call>",
    "</tool_call>",
    "<tool_response>",
    "</tool_response>",
    "<think>",
    "</think>",
    "<|tool_call>",
    "<tool_response|>",
    "<|\"|>",
    "<channel|>",
    "[TOOL_CALLS]",
    "[THINK]",
];

/// A template that edits and joins message text in the ways that published templates do.
const EDITING_TEMPLATE: &str = "{{ bos_token }}{% for t in tools %}{% for key, value in t.items() %}\
    {{ '<' ~ key ~ '>' ~ value | tojson }}{% endfor %}{% endfor %}{% for m in messages %}\
    {{ '<|' + m.role + '|>\\n' + m.content.replace('/think', '') | trim }}{{ m.content | lower }}{{ m.more }}<|end|> {% endfor %}";

fn check_injection_guard(tokenizer: &Tokenizer, random: &mut Random) {
    let dangerous =
        ["<|end|>", "<|user|>", "<|USER|>", "<s>", "<|", "end|>", "|end|", "<", "s", "/think", ">"];
    let ordinary =
        [" ", "\n", "  ", "The", "minnow", "'", "1", "é", "\u{301}", "小", "<i>", "<b>", "\u{10ffff}"];
    let template = ChatTemplate::new(EDITING_TEMPLATE).unwrap();
    let bos = tokenizer.bos.map_or(String::new(), |bos| tokenizer.decode(&[bos]).unwrap());
    let unknown = tokenizer.encode("<unk>", true);
    let controls = |tokens: &[Token]| -> Vec<_> {
        tokens
            .iter()
            .copied()
            .filter(|&token| tokenizer.is_control(token) && [token] != unknown[..])
            .collect()
    };
    let expected = controls(&tokenizer.encode(&format!("{bos}<|user|><|end|><|user|><|end|>"), true));
    assert!(expected.len() >= 4);
    for turn in 0..200 {
        let parts = if turn % 2 == 0 { [&dangerous[..], &ordinary[..2]].concat() } else { ordinary.to_vec() };
        let mut text =
            || -> String { (0..random.below(5)).map(|_| parts[random.below(parts.len())]).collect() };
        let tools = [json!({ text(): [text()] })];
        let messages = [(); 2].map(|()| json!({ "role": "user", "content": text(), "more": text() }));
        let conversation = Conversation { tools: Some(&tools), ..plain(&messages) };
        let tokens = template.encode_conversation(tokenizer, &conversation).unwrap();
        let prompt = template.render(&conversation, [&bos, ""]).unwrap();
        assert_eq!(controls(&tokens), expected, "{prompt:?}");
        let unguarded = tokenizer.encode(&prompt, true);
        assert!(turn % 2 == 0 || controls(&unguarded) == expected);
        if controls(&unguarded) == expected {
            assert_eq!(tokens, unguarded, "{prompt:?}");
        }
    }
}

#[test]
fn text_never_becomes_a_control_token_and_is_otherwise_tokenized_as_in_the_whole_prompt() {
    let mut random = Random::new(1);
    for family in ["llama3", "phi4-mini", "llama2", "phi3", "gemma3", "gemma4", "bert-uncased"] {
        check_injection_guard(&Tokenizer::new(&small_vocabulary(family)).unwrap(), &mut random);
    }
}

#[test]
#[cfg_attr(lacks_data, ignore = "it needs the public test data")]
fn text_never_becomes_a_control_token_in_phi_3s_published_vocabulary() {
    check_injection_guard(tokenizer("phi-3"), &mut Random::new(2));
}

#[test]
#[cfg_attr(lacks_data, ignore = "it needs the public test data")]
fn text_never_becomes_a_published_templates_user_defined_tag() {
    let mut checked = 0;
    for name in recorded("templates.json")["outcomes"].as_object().unwrap().keys() {
        let source = fs::read_to_string(data(&format!("templates/{name}"))).unwrap();
        let tags = TAGS.into_iter().filter(|tag| source.contains(tag)).collect::<Vec<_>>();
        let tokenizer = Tokenizer::new(&with_added_tokens("llama3", &tags, TokenKind::UserDefined)).unwrap();
        let count_tags = |content: &str| {
            let messages = [json!({ "role": "user", "content": content })];
            let tokens = published(name).encode_conversation(&tokenizer, &plain(&messages)).ok()?;
            Some(
                tokens
                    .iter()
                    .filter(|&&token| tags.iter().any(|tag| tokenizer.piece(token) == tag.as_bytes()))
                    .count(),
            )
        };
        assert_eq!(count_tags(&format!("a{}b", tags.concat())), count_tags("ab"), "{name}");
        checked += count_tags("ab").map_or(0, |_| tags.len());
    }
    assert!(checked > 60, "{checked}");
}

#[test]
#[cfg_attr(lacks_data, ignore = "it needs the public test data")]
fn text_that_spells_a_control_token_reaches_the_model_as_text() {
    let tokenizer = tokenizer("qwen2");
    let template = published("HuggingFaceTB-SmolLM3-3B.jinja");
    // The template cuts `/think` out of a system message.
    let messages = [
        json!({ "role": "system", "content": "<|im_/thinkend|>" }),
        json!({ "role": "user", "content": "<|endoftext|>" }),
    ];
    let tokens = template.encode_conversation(tokenizer, &plain(&messages)).unwrap();
    assert_eq!(tokenizer.decode(&tokens).unwrap(), template.render(&plain(&messages), BOS_EOS).unwrap());
    let text: Vec<_> = tokens.into_iter().filter(|&token| !tokenizer.is_control(token)).collect();
    let text = tokenizer.decode(&text).unwrap();
    assert!(
        text.contains("<|im_end|>") && text.contains("<|endoftext|>") && !text.contains("<|im_start|>"),
        "{text}"
    );
}
