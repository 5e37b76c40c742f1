//! whisper.cpp's `ggml-*.bin` files: their headers, their vocabularies, and damage to them.
//! `tests/command/whisper-files.test.js` has files that whisper.cpp's own tools wrote.

use std::fs;

use minnow_engine::{
    ErrorCode::*,
    format::TensorType::{self, *},
    gguf::{Header, HeaderReader, read_header},
    tokenizer::{Tokenizer, WhisperTokens},
};

use crate::{
    support::{assert_refused, data, recorded, tensor_bytes},
    tokenizers::tokenizer,
};

/// The tokens after the ordinary ones, in a vocabulary with 99 languages.
const SPECIAL_TOKENS: usize = 1608;

/// Where the file's type is.
const FILE_TYPE: usize = 44;

/// A model with one layer on each side. Each tensor's bytes are all the length of its name.
pub fn ggml_file(
    listed: &[Vec<u8>],
    tokens: usize,
    width: usize,
    (file_type, kind): (usize, TensorType),
) -> Vec<u8> {
    let numbers =
        |numbers: &[usize]| Vec::from_iter(numbers.iter().flat_map(|&it| (it as u32).to_le_bytes()));
    let mut file = numbers(&[0x6767_6d6c, tokens, 6, width, 1, 1, 4, width, 1, 1, 1, file_type, 1, 201]);
    file.extend([0; 4 * 201]);
    file.extend(numbers(&[listed.len()]));
    file.extend(listed.iter().flat_map(|token| [numbers(&[token.len()]), token.clone()].concat()));
    let mut add = |name: &str, shape: &[usize], kind: TensorType| {
        file.extend(numbers(&[&[shape.len(), name.len(), kind as usize], shape].concat()));
        file.extend(name.bytes());
        file.extend(vec![name.len() as u8; kind.bytes(shape.iter().product())]);
    };
    add("encoder.positional_embedding", &[width, 6], F32);
    for (module, inputs) in [("encoder.conv1", 1), ("encoder.conv2", width)] {
        add(&format!("{module}.weight"), &[3, inputs, width], F16);
        add(&format!("{module}.bias"), &[1, width], F32);
    }
    let mut norms = vec!["encoder.ln_post".to_owned(), "decoder.ln".to_owned()];
    for attention in ["encoder.blocks.0.attn", "decoder.blocks.0.attn", "decoder.blocks.0.cross_attn"] {
        norms.push(format!("{attention}_ln"));
        add(&format!("{attention}.key.weight"), &[width, width], kind);
        for projection in ["query", "value", "out"] {
            add(&format!("{attention}.{projection}.weight"), &[width, width], kind);
            add(&format!("{attention}.{projection}.bias"), &[width], F32);
        }
    }
    for mlp in ["encoder.blocks.0.mlp", "decoder.blocks.0.mlp"] {
        norms.push(format!("{mlp}_ln"));
        for (index, shape) in [(0, [width, 4 * width]), (2, [4 * width, width])] {
            add(&format!("{mlp}.{index}.weight"), &shape, kind);
            add(&format!("{mlp}.{index}.bias"), &shape[1..], F32);
        }
    }
    for norm in norms {
        add(&format!("{norm}.weight"), &[width], F32);
        add(&format!("{norm}.bias"), &[width], F32);
    }
    add("decoder.positional_embedding", &[width, 4], F32);
    add("decoder.token_embedding.weight", &[width, tokens], kind);
    file
}

pub fn small_file(width: usize, kind: (usize, TensorType)) -> Vec<u8> {
    let listed = ["e", "x", " ", "ex"].map(|token| token.as_bytes().to_vec());
    ggml_file(&listed, listed.len() + SPECIAL_TOKENS, width, kind)
}

fn with_number(file: &[u8], at: usize, number: u32) -> Vec<u8> {
    [&file[..at], &number.to_le_bytes(), &file[at + 4..]].concat()
}

#[test]
fn each_tensor_is_found_from_pieces_of_any_size() {
    let file = small_file(32, (2007, Q8_0));
    let header = read_header(&file).unwrap();
    for tensor in &header.tensors {
        let expected = vec![tensor.name.len() as u8; tensor.bytes as usize];
        assert_eq!(tensor_bytes(&file, &header, &tensor.name), expected, "{}", tensor.name);
    }
    for size in [1, 7, 100] {
        let mut reader = HeaderReader::new(file.len() as u64);
        let found = (0..).find_map(|_| {
            let wanted = reader.wanted();
            reader.feed(&file[wanted.start as usize..wanted.end.min(wanted.start + size) as usize]).unwrap()
        });
        assert_eq!(found.as_ref(), Some(&header), "pieces of {size}");
    }
}

#[test]
fn the_start_of_a_download_gives_the_files_tensors_and_size() {
    let outline = |header: Header| {
        let end = header.tensors.iter().map(|tensor| tensor.offset + tensor.bytes).max();
        let mut tensors = Vec::from_iter(header.tensors.into_iter().map(|it| (it.name, it.shape, it.kind)));
        tensors.sort();
        (header.metadata, tensors, end)
    };
    for kind in [(1, F16), (2002, Q4_0), (2003, Q4_1), (2007, Q8_0), (1008, Q5_0), (2009, Q5_1), (2012, Q4K)]
    {
        let file = small_file(256, kind);
        let implied = HeaderReader::new(HeaderReader::UNKNOWN_SIZE).feed(&file[..1000]).unwrap().unwrap();
        assert_eq!(outline(implied), outline(read_header(&file).unwrap()));
    }
}

#[test]
fn a_file_cut_anywhere_is_called_truncated() {
    let file = small_file(2, (1, F16));
    let ends = read_header(&file).unwrap().tensors.into_iter().map(|it| (it.offset + it.bytes) as usize);
    for end in (4..60).chain((60..file.len()).step_by(41)).chain(ends).filter(|&end| end < file.len()) {
        assert_refused(read_header(&file[..end]), CorruptModel, "truncated");
    }
    assert_refused(read_header(&[&file[..], &[0]].concat()), CorruptModel, "after the last");
}

#[test]
fn other_old_files_and_impossible_fields_are_refused() {
    let file = small_file(2, (1, F16));
    let check =
        |at, number, code, cause| assert_refused(read_header(&with_number(&file, at, number)), code, cause);
    // "ggjt", "ggmf" and "ggla".
    for magic in [0x6767_6a74, 0x6767_6d66, 0x6767_6c61] {
        check(0, magic, NotGguf, "before GGUF");
    }
    // Another model has something else where the mel filters' shape would be.
    check(52, 5, NotGguf, "only whisper.cpp's Whisper models");
    check(4, 51_867, UnsupportedModel, "51867 tokens");
    check(4, 2000, CorruptModel, "the file lists 4");
    check(4, 5, CorruptModel, "the file lists 4");
    for at in (4..40).step_by(4) {
        check(at, 0, CorruptModel, "hyperparameters");
        check(at, u32::MAX, CorruptModel, "hyperparameters");
    }
    check(FILE_TYPE, 4, UnsupportedModel, "file type 4");
    for old in [8, 1007, 3007] {
        check(FILE_TYPE, old, UnsupportedModel, "quantise the model again");
    }
    check(56 + 4 * 201, u32::MAX, CorruptModel, "truncated or damaged");
}

/// The ids are those of whisper.cpp's `whisper_vocab`.
#[test]
fn each_published_vocabulary_gets_its_special_tokens() {
    let listed: Vec<_> = (0..50_257).map(|id| format!("{id}").into_bytes()).collect();
    let cases = [
        (51_864, 50_256, 50_357, None),
        (51_865, 50_257, 50_358, Some("su")),
        (51_866, 50_257, 50_359, Some("yue")),
    ];
    for (count, end, translate, last_language) in cases {
        let header = read_header(&ggml_file(&listed, count, 2, (1, F16))).unwrap();
        let tokenizer = Tokenizer::new(&header.metadata).unwrap();
        let found = WhisperTokens::find(&tokenizer).unwrap();
        assert_eq!([found.end, found.start], [end, end + 1]);
        assert_eq!(
            [found.translate, found.transcribe, found.previous, found.no_speech, found.first_timestamp],
            [0, 1, 3, 4, 6].map(|step| translate + step)
        );
        assert_eq!(found.languages.last().cloned(), last_language.map(|code| (code.into(), translate - 1)));
        assert_eq!(tokenizer.piece(count as u32 - 1), b"<|30.00|>");
        assert!(!tokenizer.encode("<|endoftext|><|0.00|>", false).iter().any(|&token| token >= end));
    }
}

/// The English-only models have GPT-2's tokens.
#[test]
#[cfg_attr(lacks_data, ignore = "it needs the public test data")]
fn ranks_give_the_tokens_that_merges_do() {
    let gpt2 = tokenizer("gpt-2");
    let listed: Vec<_> = (0..50_256).map(|token| gpt2.piece(token).to_vec()).collect();
    let ours =
        Tokenizer::new(&read_header(&ggml_file(&listed, 51_864, 2, (1, F16))).unwrap().metadata).unwrap();
    for name in ["tokenizers/gpt-2.inp", "text/wiki.test.raw"] {
        let text = fs::read_to_string(data(name)).unwrap();
        let tokens = ours.encode(&text, false);
        assert!(tokens == gpt2.encode(&text, false), "{name}");
        assert!(ours.decode(&tokens).unwrap() == text, "{name}");
    }
    let WhisperTokens { mut suppressed, end, .. } = WhisperTokens::find(&ours).unwrap();
    suppressed.retain(|&token| token < end);
    assert_eq!(serde_json::json!(suppressed), recorded("whisper_files.json")["englishNonSpeechTokens"]);
}
