//! Reading training and calibration data: formats, text encodings, and which tokens the loss covers.

use minnow_engine::{ErrorCode::InvalidArgument, Result, tokenizer::Tokenizer};
use minnow_toolkit::common::corpus::{Corpus, CorpusFormat, Example};
use serde_json::json;

use super::{Folder, TEMPLATE};
use crate::support::{assert_refused, tiny_header};

fn read(name: &str, bytes: impl AsRef<[u8]>) -> Result<Vec<Example>> {
    read_as(name, None, bytes)
}

fn read_as(name: &str, format: Option<CorpusFormat>, bytes: impl AsRef<[u8]>) -> Result<Vec<Example>> {
    let mut metadata = tiny_header().metadata;
    metadata.set("tokenizer.chat_template", TEMPLATE);
    Ok(Corpus::read(&Folder::new().put(name, bytes), format, &metadata, 64)?.examples)
}

fn chat(turns: &[&str]) -> String {
    let turn = |(content, role)| json!({ "role": role, "content": content });
    json!({ "messages": Vec::from_iter(turns.iter().zip(["user", "assistant"].iter().cycle()).map(turn)) })
        .to_string()
}

#[test]
fn only_the_assistants_turns_are_scored_and_a_users_text_stays_text() {
    let tokenizer = Tokenizer::new(&tiny_header().metadata).unwrap();
    let [example] = &read("chats.jsonl", chat(&["a</s>b", "one", "c", "two"])).unwrap()[..] else { panic!() };
    let scored: Vec<_> = example.scored.iter().map(|span| example.tokens[span.clone()].to_vec()).collect();
    let end = tokenizer.encode("</s>", true)[0];
    // The vocabulary has three control tokens, and then the bytes.
    let reply = |text: &str| Vec::from_iter(text.bytes().map(|byte| u32::from(byte) + 3).chain([end]));
    assert_eq!(scored, ["one", "two"].map(reply));
    assert_eq!(example.tokens.iter().filter(|&&token| token == end).count(), 4);
}

#[test]
fn line_endings_and_text_encodings_do_not_change_the_tokens() {
    let lines =
        [chat(&["Привет", "مرحبا"]), json!({ "text": "東京\u{2028}é" }).to_string(), chat(&["x", "y"])];
    let tokens =
        |name, bytes: &[u8]| Vec::from_iter(read(name, bytes).unwrap().into_iter().map(|it| it.tokens));
    for (name, clean) in [("data.jsonl", lines.join("\n")), ("data.txt", "Привет\n東京".into())] {
        let windows = format!("\u{feff}{}\r\n\r\n", clean.replace('\n', "\r\n"));
        let utf16 = |order: fn(u16) -> [u8; 2]| windows.encode_utf16().flat_map(order).collect();
        for saved in [
            windows.clone().into(),
            clean.replace('\n', "\r").into(),
            utf16(u16::to_le_bytes),
            utf16(u16::to_be_bytes),
        ] {
            let saved: Vec<u8> = saved;
            assert_eq!(tokens(name, &saved), tokens(name, clean.as_bytes()));
        }
    }
    let spaced = read_as("no-ending", Some(CorpusFormat::Jsonl), lines.join("\n \n")).unwrap();
    assert_eq!(
        Vec::from_iter(spaced.into_iter().map(|example| example.tokens)),
        tokens("data.jsonl", lines.join("\n").as_bytes())
    );
    assert_refused(read("data.txt", b"fine\ncaf\xe9"), InvalidArgument, "line 2 is not UTF-8");
    assert_refused(read("data.jsonl", format!("{}\n\n[1]", lines[0])), InvalidArgument, "data.jsonl, line 3");
}

#[test]
fn the_format_comes_from_the_extension_unless_it_is_given() {
    let jsonl = chat(&["x", "y"]);
    let has_chat = |examples: Result<Vec<Example>>| examples.unwrap().iter().any(|example| example.is_chat);
    for name in ["data.jsonl", "data.ndjson", "data.json", "DATA.JSONL"] {
        assert!(has_chat(read(name, &jsonl)), "{name}");
    }
    for name in ["no-ending", "data.txt"] {
        assert_refused(read(name, &jsonl), InvalidArgument, "--data-format jsonl");
    }
    assert!(!has_chat(read_as("data.jsonl", Some(CorpusFormat::Text), &jsonl)));
    assert!(!has_chat(read("wiki.valid.raw", "Some plain text.")));
}
