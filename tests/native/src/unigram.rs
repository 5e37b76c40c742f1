//! The Unigram tokenizer and its charsmap, converted and compared with Hugging Face's.

use minnow_engine::{
    ErrorCode::*,
    gguf::{Array, Metadata, ValueType},
    random::Random,
    tokenizer::{CHARSMAP_KEY, Tokenizer},
};
use serde_json::{Value, json};

use crate::{
    support::{assert_refused, recorded},
    vocabularies::{converted, digest, digests, recorded_texts},
};

fn tokenizer_json() -> Value {
    serde_json::from_str(recorded("vocabularies.json")["unigram"]["file"].as_str().unwrap()).unwrap()
}

fn with_charsmap(metadata: &Metadata, charsmap: &[u8]) -> minnow_engine::Result<Tokenizer> {
    let mut metadata = metadata.clone();
    metadata.set(CHARSMAP_KEY, Array::of_bytes(charsmap.into()));
    Tokenizer::new(&metadata)
}

#[test]
fn texts_and_pairs_get_hugging_faces_tokens() {
    let expected = &recorded("vocabularies.json")["unigram"];
    // Later versions of transformers write other steps for the same SentencePiece settings.
    let mut later = tokenizer_json();
    let squeeze = json!({ "type": "Replace", "pattern": { "Regex": " {2,}" }, "content": " " });
    later["normalizer"] = json!({ "type": "Sequence", "normalizers": [later["normalizer"], squeeze] });
    later["pre_tokenizer"] = later["pre_tokenizer"]["pretokenizers"][1].take();
    for file in [tokenizer_json(), later] {
        let tokenizer = Tokenizer::new(&converted(&file).unwrap()).unwrap();
        assert_eq!(digests(|text| tokenizer.encode_document(text)), expected["digests"]);
        let [before, between, after] = tokenizer.pair_delimiters();
        let [first, second] = [0, 1].map(|index| tokenizer.encode(&recorded_texts()[index], false));
        assert_eq!(digest(&[before, first, between, second, after].concat()), expected["pair"]);
        assert_eq!(tokenizer.decode(&tokenizer.encode(" the  ﬁns ", false)).unwrap(), "the fins");
        let typed = tokenizer.encode("<s></s>[PAD639]", false);
        assert!(typed.iter().all(|token| ![0, 2, 639].contains(token)), "{typed:?}");
    }
}

#[test]
fn a_very_long_word_survives_a_round_trip() {
    let tokenizer = Tokenizer::new(&converted(&tokenizer_json()).unwrap()).unwrap();
    let word = "minnow".repeat(30_000);
    assert!(tokenizer.decode(&tokenizer.encode(&word, false)).unwrap() == word);
    assert_eq!(tokenizer.encode(&"\u{302}".repeat(100_000), false).len(), 2);
}

#[test]
fn a_damaged_charsmap_is_refused_or_harmless() {
    let metadata = converted(&tokenizer_json()).unwrap();
    let charsmap = metadata.array(CHARSMAP_KEY, ValueType::U8).unwrap().unwrap().bytes();
    for length in [1, 4, 100] {
        assert_refused(with_charsmap(&metadata, &charsmap[..length]), CorruptModel, "is damaged");
    }
    assert_refused(
        with_charsmap(&metadata, &[charsmap, &[b'a'; 65]].concat()),
        CorruptModel,
        "over 64 bytes",
    );
    let text = recorded_texts().concat();
    let original = Tokenizer::new(&metadata).unwrap().encode(&text, false);
    let mut random = Random::new(1);
    let mut changed = 0;
    for _ in 0..300 {
        let mut damaged = charsmap.to_vec();
        for _ in 0..8 {
            damaged[random.below(charsmap.len())] ^= 1 << random.below(8);
        }
        if let Ok(tokenizer) = with_charsmap(&metadata, &damaged) {
            changed += usize::from(tokenizer.encode(&text, false) != original);
        }
    }
    assert!(changed > 30, "only {changed} of the damaged rules were reached");
}

#[test]
fn what_gguf_cannot_express_is_refused() {
    let changes = [
        ("/normalizer", json!({ "type": "Lowercase" }), UnsupportedModel, "Lowercase"),
        ("/normalizer/precompiled_charsmap", json!("?"), CorruptModel, "not base64"),
        ("/pre_tokenizer", Value::Null, UnsupportedModel, "spell spaces"),
        ("/model/unk_id", Value::Null, UnsupportedModel, "no unknown token"),
        ("/model/vocab/5", json!(["a"]), CorruptModel, "no score"),
        ("/model/vocab/5/0", json!("a".repeat(256)), UnsupportedModel, "256 bytes"),
    ];
    for (path, value, code, cause) in changes {
        let mut json = tokenizer_json();
        *json.pointer_mut(path).unwrap() = value;
        assert_refused(converted(&json), code, cause);
    }
}
