//! Converted tokenizers against Hugging Face's, for each family of models.

use std::fs;

use minnow_engine::{
    ErrorCode::*,
    Result, Token,
    format::TensorType,
    gguf::{Array, Metadata, ValueType},
    tokenizer::{TokenKind, Tokenizer},
};
use minnow_toolkit::convert::convert;
use safetensors::{Dtype, tensor::TensorView};
use serde_json::{Value, json};

use crate::{
    support::{assert_refused, recorded, sha256},
    tokenizers::tokenizer,
};

const VOCAB_SIZE: usize = 640;

pub fn digest(tokens: &[Token]) -> String {
    sha256(format!("{tokens:?}"))[..8].into()
}

pub fn recorded_texts() -> Vec<String> {
    serde_json::from_value(recorded("vocabularies.json")["texts"].take()).unwrap()
}

/// The digests of the tokens of those texts, as they are recorded.
pub fn digests(encode: impl Fn(&str) -> Vec<Token>) -> String {
    Vec::from_iter(recorded_texts().iter().map(|text| digest(&encode(text)))).join(" ")
}

/// The `tokenizer.json` of a recorded family.
fn tokenizer_json(family: &str) -> Value {
    let recorded = recorded("tokenizers.json");
    let family = &recorded["families"][family];
    let mut json: Value = serde_json::from_str(family["outline"].as_str().unwrap()).unwrap();
    let words = |list: &str| {
        recorded["vocabularies"][family["vocabulary"].as_str().unwrap()][list].as_str().unwrap().split(' ')
    };
    let first = recorded["first"].as_array().unwrap().iter().map(|text| text.as_str().unwrap());
    json["model"]["vocab"] = first.chain(words("tokens")).zip(0..).collect();
    if json["model"]["type"] == "BPE" {
        json["model"]["merges"] = json!(words("merges").collect::<Vec<_>>().chunks(2).collect::<Vec<_>>());
    }
    json
}

/// Converts the tokenizer as part of a minimal model.
pub fn converted(tokenizer: &Value) -> Result<Metadata> {
    let folder = tempfile::tempdir().unwrap();
    let config = json!({
        "model_type": "llama", "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1,
        "num_attention_heads": 1, "vocab_size": VOCAB_SIZE, "tie_word_embeddings": true,
    });
    let layer = |name: &str| format!("layers.0.{name}");
    let matrices = "self_attn.q self_attn.k self_attn.v self_attn.o mlp.gate mlp.up mlp.down".split(' ');
    let norms = [layer("input_layernorm"), layer("post_attention_layernorm"), "norm".into()];
    let shapes = matrices
        .map(|name| (layer(name) + "_proj", vec![32, 32]))
        .chain(norms.map(|name| (name, vec![32])))
        .chain([("embed_tokens".into(), vec![VOCAB_SIZE, 32])]);
    let zeros = vec![0; VOCAB_SIZE * 32 * 4];
    let views = shapes.map(|(name, shape)| {
        let bytes = &zeros[..4 * shape.iter().product::<usize>()];
        (format!("model.{name}.weight"), TensorView::new(Dtype::F32, shape, bytes).unwrap())
    });
    let write = |name: &str, bytes: &[u8]| fs::write(folder.path().join(name), bytes).unwrap();
    write("model.safetensors", &safetensors::serialize(views, None).unwrap());
    write("config.json", config.to_string().as_bytes());
    write("tokenizer.json", tokenizer.to_string().as_bytes());
    let target = folder.path().join("model.gguf");
    Ok(convert(folder.path().to_str().unwrap(), &target, TensorType::F32, &mut |_, _, _| ())?.metadata)
}

/// A small vocabulary of a recorded family.
pub fn small_vocabulary(family: &str) -> Metadata {
    converted(&tokenizer_json(family)).unwrap()
}

pub fn with_added_tokens(family: &str, texts: &[&str], kind: TokenKind) -> Metadata {
    let mut tokenizer = tokenizer_json(family);
    let added = (VOCAB_SIZE - texts.len()..)
        .zip(texts)
        .map(|(id, text)| json!({ "id": id, "content": text, "special": true }));
    tokenizer["added_tokens"].as_array_mut().unwrap().extend(added);
    // The converter chooses their token type itself, so override it.
    let mut metadata = converted(&tokenizer).unwrap();
    let kinds = metadata.array("tokenizer.ggml.token_type", ValueType::I32).unwrap().unwrap();
    let original = kinds
        .items()
        .take(VOCAB_SIZE - texts.len())
        .map(|bytes| i32::from_le_bytes(bytes.try_into().unwrap()));
    let kinds = Array::of_i32(original.chain(texts.iter().map(|_| kind as i32)));
    metadata.set("tokenizer.ggml.token_type", kinds);
    metadata
}

#[test]
fn converted_tokenizers_agree_with_hugging_faces() {
    let recorded = recorded("tokenizers.json");
    let texts: Vec<_> =
        recorded["texts"].as_array().unwrap().iter().map(|text| text.as_str().unwrap()).collect();
    for (name, family) in recorded["families"].as_object().unwrap() {
        let metadata = small_vocabulary(name);
        let names = ["tokenizer.ggml.model", "tokenizer.ggml.pre"].map(|key| metadata.string(key).unwrap());
        assert!(names.contains(&family["name"].as_str()), "{name}: {names:?}");
        let tokenizer = Tokenizer::new(&metadata).unwrap();
        for (text, expected) in texts.iter().zip(family["digests"].as_array().unwrap()) {
            let Some(expected) = expected.as_str() else { continue };
            let tokens = tokenizer.encode(text, true);
            assert_eq!(digest(&tokens), expected, "{name}: {text:?} gave {tokens:?}");
        }
        assert_eq!(digest(&tokenizer.encode_document(texts[0])), family["document"], "{name}");
        if family["vocabulary"] != "words" {
            assert_eq!(tokenizer.decode(&tokenizer.encode(texts[1], true)).unwrap(), texts[1], "{name}");
        }
    }
}

#[test]
#[cfg_attr(lacks_data, ignore = "it needs the public test data")]
fn wordpiece_agrees_with_minilms_on_every_character() {
    // BGE and MiniLM both have BERT's uncased vocabulary.
    let tokenizer = tokenizer("bert-bge");
    let recorded = recorded("tokenizers.json");
    for (block, expected) in
        (0..0x34).chain([0xe0, 0x10f]).zip(recorded["everyCharacter"].as_str().unwrap().split(' '))
    {
        let letters = (block << 12..(block + 1) << 12).filter_map(char::from_u32);
        let text: String = letters.flat_map(|letter| ['a', letter, 'b', ' ', letter, ' ']).collect();
        assert_eq!(digest(&tokenizer.encode_document(&text)), expected, "U+{block:X}000 onwards");
    }
}

#[test]
fn tokenizers_that_gguf_cannot_express_are_refused() {
    let changes = [
        ("qwen35", "/pre_tokenizer/pretokenizers/0/pattern/Regex", json!(r"\w+"), "pre-tokenizer"),
        ("qwen35", "/pre_tokenizer/pretokenizers/0/behavior", json!("Removed"), "step"),
        ("qwen35", "/added_tokens/1/single_word", json!(true), "whole word"),
        ("mistral-nemo", "/model/ignore_merges", json!(false), "pre-tokenizer"),
        ("mistral", "/pre_tokenizer/split", json!(true), "step"),
        ("llama2", "/normalizer/normalizers/0", json!({ "type": "NFKC" }), "NFKC"),
        ("llama2", "/model/merges/0", json!(["T", "T"]), "not made by SentencePiece"),
        ("llama2", "/model/vocab", json!(7), "no vocabulary"),
        ("gemma4", "/model/merges/0", json!(["T", "\n"]), "newlines"),
        ("bert-cased", "/normalizer/handle_chinese_chars", json!(false), "as BERT's does"),
    ];
    for (family, path, value, cause) in changes {
        let mut json = tokenizer_json(family);
        *json.pointer_mut(path).unwrap() = value;
        assert_refused(converted(&json), UnsupportedModel, cause);
    }
}
