use std::{fs, io::Read};

use minnow_engine::{
    ErrorCode,
    generation::Random,
    gguf::read_header,
    tokenizer::{PreTokenizer, Tokenizer},
};

use crate::support::{assert_refused, data};

pub fn tokenizer(name: &str) -> Option<minnow_engine::Result<Tokenizer>> {
    let mut file = Vec::new();
    flate2::read::GzDecoder::new(fs::File::open(data(&format!("tokenizers/{name}.gguf.gz"))?).unwrap())
        .read_to_end(&mut file)
        .unwrap();
    Some(Tokenizer::new(&read_header(&file).unwrap().metadata))
}

#[test]
fn vocabularies_give_llama_cpps_tokens_and_decode_back() {
    for name in ["gpt-2", "starcoder", "llama-bpe", "qwen2", "llama-spm", "phi-3", "gemma-2"] {
        let Some(tokenizer) = tokenizer(name) else { return };
        let tokenizer = tokenizer.unwrap();
        let [inputs, outputs] = ["inp", "out"]
            .map(|end| fs::read_to_string(data(&format!("tokenizers/{name}.{end}")).unwrap()).unwrap());
        let cases: Vec<_> = inputs.split_terminator("\n__ggml_vocab_test__\n").zip(outputs.lines()).collect();
        assert!(cases.len() > 40);
        for (text, ids) in cases {
            let expected: Vec<u32> = ids.split_whitespace().map(|id| id.parse().unwrap()).collect();
            assert_eq!(tokenizer.encode(text, false), expected, "{name}: {text:?}");
            assert_eq!(tokenizer.decode(&expected).unwrap(), text, "{name}");
        }
    }
}

#[test]
fn vocabularies_that_would_be_misread_are_refused() {
    for name in ["falcon", "deepseek-llm", "tekken", "qwen35", "bert-bge"] {
        let Some(tokenizer) = tokenizer(name) else { return };
        assert_refused(tokenizer, ErrorCode::UnsupportedModel, "not supported");
    }
}

#[test]
fn scanners_split_as_their_regular_expressions_do() {
    let letters: Vec<char> =
        "  \n\r\t\u{a0}\u{85}\u{3000}''sStTrevmlLdſ012٣½Ⅷé漢ǅ\u{301}.!-_🙂\u{200d}\0".chars().collect();
    let mut random = Random::new(1);
    for pre_tokenizer in PreTokenizer::ALL {
        let stages: Vec<_> =
            pre_tokenizer.patterns().map(|pattern| fancy_regex::Regex::new(pattern).unwrap()).collect();
        for _ in 0..5000 {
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
fn one_endless_word_survives_a_round_trip() {
    for name in ["llama-bpe", "llama-spm"] {
        let Some(tokenizer) = tokenizer(name) else { return };
        let tokenizer = tokenizer.unwrap();
        for text in ["a", " ", "\n", "<|"].map(|unit| unit.repeat(200_000)) {
            assert!(tokenizer.decode(&tokenizer.encode(&text, true)).unwrap() == text);
        }
    }
}
