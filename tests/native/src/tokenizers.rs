//! Tokenizers on published vocabularies, against llama.cpp's test vectors.

use std::{
    fs,
    io::Read,
    sync::{LazyLock, OnceLock},
};

use minnow_engine::{
    ErrorCode::*,
    gguf::{Array, Metadata, read_header},
    random::Random,
    tokenizer::{PreTokenizer, TRIM_KEYS, Tokenizer},
};

use crate::{
    support::{assert_refused, data, recorded, tiny_header},
    vocabularies::digests,
};

const NAMES: [&str; 12] = [
    "bert-bge",
    "deepseek-llm",
    "falcon",
    "gemma-2",
    "gpt-2",
    "llama-bpe",
    "llama-spm",
    "phi-3",
    "qwen2",
    "qwen35",
    "starcoder",
    "tekken",
];

fn metadata(name: &str) -> Metadata {
    let packed = fs::File::open(data(&format!("tokenizers/{name}.gguf.gz"))).unwrap();
    let mut file = Vec::new();
    flate2::read::GzDecoder::new(packed).read_to_end(&mut file).unwrap();
    read_header(&file).unwrap().metadata
}

/// A published vocabulary, loaded once for all the tests.
pub fn tokenizer(name: &str) -> &'static Tokenizer {
    static LOADED: LazyLock<[OnceLock<Tokenizer>; NAMES.len()]> = LazyLock::new(Default::default);
    LOADED[NAMES.iter().position(|&known| known == name).unwrap()]
        .get_or_init(|| Tokenizer::new(&metadata(name)).unwrap())
}

#[test]
#[cfg_attr(lacks_data, ignore = "it needs the public test data")]
fn other_pre_tokenizers_give_the_recorded_tokens_with_gpt_2s_vocabulary() {
    let mut metadata = metadata("gpt-2");
    for (name, expected) in recorded("vocabularies.json")["preTokenizers"].as_object().unwrap() {
        metadata.set("tokenizer.ggml.pre", &name[..]);
        let tokenizer = Tokenizer::new(&metadata).unwrap();
        assert_eq!(digests(|text| tokenizer.encode(text, false)), *expected, "{name}");
    }
}

#[test]
#[cfg_attr(lacks_data, ignore = "it needs the public test data")]
fn rwkvs_tokenizer_gives_llama_cpps_tokens_and_decodes_back() {
    let gpt2 = tokenizer("gpt-2");
    let escaped = (0..gpt2.len() as u32).map(|token| gpt2.piece(token).escape_ascii().to_string());
    let mut metadata = Metadata::default();
    metadata.set("tokenizer.ggml.model", "rwkv");
    metadata.set("tokenizer.ggml.tokens", Array::of_strings(escaped));
    let tokenizer = Tokenizer::new(&metadata).unwrap();
    let encode = |text: &str| {
        let tokens = tokenizer.encode_document(text);
        assert_eq!(tokenizer.decode(&tokens).unwrap(), text);
        tokens
    };
    assert_eq!(digests(encode), recorded("vocabularies.json")["rwkv"]);
}

#[test]
#[cfg_attr(lacks_data, ignore = "it needs the public test data")]
fn vocabularies_give_llama_cpps_tokens_and_decode_back() {
    for name in NAMES {
        let tokenizer = tokenizer(name);
        let [inputs, outputs] =
            ["inp", "out"].map(|end| fs::read_to_string(data(&format!("tokenizers/{name}.{end}"))).unwrap());
        let cases: Vec<_> = inputs.split_terminator("\n__ggml_vocab_test__\n").zip(outputs.lines()).collect();
        assert!(cases.len() > 40);
        for (text, ids) in cases {
            let expected: Vec<u32> = ids.split_whitespace().map(|id| id.parse().unwrap()).collect();
            assert_eq!(tokenizer.encode(text, false), expected, "{name}: {text:?}");
            // WordPiece loses case, accents and spacing.
            if name != "bert-bge" {
                assert_eq!(tokenizer.decode(&expected).unwrap(), text, "{name}");
            }
        }
    }
}

#[test]
#[cfg_attr(lacks_data, ignore = "it needs the public test data")]
fn each_family_has_its_bos_and_eos_tokens() {
    let families: [(_, _, &[_]); 7] = [
        ("bert-bge", "[CLS]a[SEP]", &["[SEP]"]),
        ("gemma-2", "<bos>a", &["<eos>", "<end_of_turn>"]),
        ("llama-bpe", "<|begin_of_text|>a", &["<|end_of_text|>", "<|eot_id|>"]),
        ("llama-spm", "<s>a", &["</s>"]),
        ("phi-3", "<s>a", &["<|endoftext|>", "<|end|>"]),
        ("qwen35", "a", &["<|endoftext|>", "<|im_end|>"]),
        ("tekken", "<s>a", &["</s>"]),
    ];
    for (name, document, ends) in families {
        let tokenizer = tokenizer(name);
        assert_eq!(tokenizer.decode(&tokenizer.encode_document("a")).unwrap(), document);
        let texts: Vec<_> =
            tokenizer.end_tokens().iter().map(|&end| tokenizer.decode(&[end]).unwrap()).collect();
        assert_eq!(texts, ends);
        let controls = |text| {
            tokenizer.encode_document(text).iter().filter(|&&token| tokenizer.is_control(token)).count()
        };
        assert_eq!(controls(ends[0]), controls("a"), "{name}");
    }
}

#[test]
#[cfg_attr(lacks_data, ignore = "it needs the public test data")]
fn phi_3s_special_tokens_strip_the_white_space_after_them() {
    let tokenizer = tokenizer("phi-3");
    // From llama-tokenize.
    let expected = [32010, 6324, 32007, 32001, 32000, 29871, 13];
    assert_eq!(tokenizer.encode("<|user|>\nHi<|end|>\n<|assistant|>\n<|endoftext|>\n", true), expected);
}

#[test]
fn vocabularies_that_would_be_misread_are_refused() {
    let check = |change: fn(&mut Metadata), code, cause| {
        let mut metadata = tiny_header().metadata;
        change(&mut metadata);
        assert_refused(Tokenizer::new(&metadata), code, cause);
    };
    fn byte_level(metadata: &mut Metadata, pre_tokenizer: Option<&str>) {
        metadata.set("tokenizer.ggml.model", "gpt2");
        metadata.0.remove("tokenizer.ggml.pre");
        metadata.0.extend(pre_tokenizer.map(|name| ("tokenizer.ggml.pre".into(), name.into())));
    }
    fn specials(metadata: &mut Metadata, count: usize, bytes: usize) {
        metadata.set("tokenizer.ggml.model", "bert");
        metadata.set("tokenizer.ggml.tokens", Array::of_strings(vec!["a".repeat(bytes); count]));
        metadata.set("tokenizer.ggml.token_type", Array::of_i32(vec![3; count]));
    }
    check(|it| it.set("tokenizer.ggml.model", "plamo2"), UnsupportedModel, "\"plamo2\" tokenizer");
    check(|it| byte_level(it, Some("jais")), UnsupportedModel, "\"jais\" pre-tokenizer");
    check(|it| byte_level(it, None), UnsupportedModel, "does not name its pre-tokenizer");
    check(|it| it.set("tokenizer.ggml.model", "gemma4"), CorruptModel, "merges is missing");
    check(|it| it.set("tokenizer.ggml.eos_token_id", 300), CorruptModel, "outside the vocabulary");
    check(|it| it.set(TRIM_KEYS[0], Array::of_i32([-1])), CorruptModel, "outside the vocabulary");
    check(|it| specials(it, 10, 257), UnsupportedModel, "token 0 passes the limit");
    check(|it| specials(it, 20_000, 256), UnsupportedModel, "token 16384 passes the limit");
}

#[test]
fn pre_tokenizers_split_as_their_regular_expressions_do() {
    let letters: Vec<char> =
        "  \n\r\t\u{a0}\u{85}\u{3000}''sStTrevmlLdſ012٣½Ⅷéʰ漢가ǅЖ×\u{301}\u{93e}.!-_/$`。’🙂\u{200d}\0"
            .chars()
            .collect();
    let mut random = Random::new(1);
    for pre_tokenizer in PreTokenizer::ALL {
        let stages: Vec<_> =
            pre_tokenizer.patterns().map(|pattern| fancy_regex::Regex::new(pattern).unwrap()).collect();
        for _ in 0..4000 {
            let text: String = (0..random.below(14)).map(|_| letters[random.below(letters.len())]).collect();
            let mut expected = vec![&text[..]];
            for stage in &stages {
                let split = |piece| {
                    let piece: &str = piece;
                    let matches = stage
                        .find_iter(piece)
                        .map(Result::unwrap)
                        .flat_map(|found| [found.start(), found.end()]);
                    let bounds: Vec<_> = [0].into_iter().chain(matches).chain([piece.len()]).collect();
                    bounds
                        .windows(2)
                        .map(|pair| &piece[pair[0]..pair[1]])
                        .filter(|part| !part.is_empty())
                        .collect::<Vec<_>>()
                };
                expected = expected.into_iter().flat_map(split).collect();
            }
            let mut found = Vec::new();
            pre_tokenizer.split(&text, &mut |word| found.push(word));
            assert_eq!(found, expected, "{}", pre_tokenizer.names[0]);
        }
    }
}

#[test]
#[cfg_attr(lacks_data, ignore = "it needs the public test data")]
fn a_very_long_word_survives_a_round_trip() {
    for name in ["deepseek-llm", "llama-bpe", "llama-spm", "tekken"] {
        let tokenizer = tokenizer(name);
        for text in ["a", " ", "\n", "<|", "\u{301}A"].map(|unit| unit.repeat(100_000)) {
            assert!(tokenizer.decode(&tokenizer.encode(&text, true)).unwrap() == text);
        }
    }
}
