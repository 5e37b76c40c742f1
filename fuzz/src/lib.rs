//! What must hold for any input. Each function gives whether the input was accepted.
//!
//! The native tests include this file, and run it on seeded damage.

use minnow_engine::{
    ErrorCode,
    gguf::{Array, HeaderReader, Metadata, read_header, write_header},
    tokenizer::{PreTokenizer, TRIM_KEYS, Tokenizer},
};
use minnow_runtime::{ChatTemplate, Conversation};
use serde_json::json;

pub fn gguf(file: &[u8]) -> bool {
    let whole = read_header(file);
    let mut reader = HeaderReader::new(file.len() as u64);
    let in_pieces = file.chunks(64).find_map(|piece| reader.feed(piece).transpose());
    let mut header = match whole {
        Ok(header) => header,
        Err(error) => {
            assert!(matches!(
                error.code,
                ErrorCode::NotGguf | ErrorCode::CorruptModel | ErrorCode::UnsupportedModel
            ));
            assert!(in_pieces.is_none_or(|result| result.is_err()));
            return false;
        }
    };
    assert!(header.tensors.iter().all(|tensor| tensor.offset + tensor.bytes <= file.len() as u64));
    let mut in_pieces = in_pieces.expect("a header").expect("the same header");
    assert_eq!(in_pieces.tensors, header.tensors);
    // As bytes, since a value may be NaN.
    assert_eq!(write_header(&mut in_pieces), write_header(&mut header));
    if let Ok(tokenizer) = Tokenizer::new(&header.metadata) {
        exercise(&tokenizer, "<s> Some text, é 小\n");
    }
    true
}

pub fn safetensors(file: &[u8]) -> bool {
    let Ok(tensors) = minnow_toolkit::safetensors::read(file) else { return false };
    for (_, tensor) in tensors {
        let values =
            usize::try_from(tensor.shape.iter().product::<u64>()).expect("values that are in the file");
        assert!(values > 0 && !tensor.shape.is_empty());
        assert_eq!(tensor.bytes.len(), tensor.kind.bytes(values));
    }
    true
}

/// The first byte chooses the tokenizer. Then come fields that end in 0xFF: a text, and tokens, each after a
/// byte that gives its kind and its score. Every way to cut a token in two is a merge.
pub fn tokenizer(bytes: &[u8]) -> bool {
    let Some((&choice, rest)) = bytes.split_first() else { return false };
    let mut fields = rest.split(|&byte| byte == 0xff);
    let text = String::from_utf8_lossy(fields.next().unwrap_or_default());
    let (traits, tokens): (Vec<u8>, Vec<_>) = fields.filter_map(<[u8]>::split_first).unzip();
    let merges = tokens
        .iter()
        .flat_map(|token| (1..token.len().min(16)).map(|at| [&token[..at], b" ", &token[at..]].concat()));
    let having = |bit: u8| {
        Array::of_i32((0..).zip(&traits).filter(|(_, traits)| *traits & bit != 0).map(|(id, _)| id))
    };
    let mut metadata = Metadata::default();
    metadata.set("tokenizer.ggml.model", ["gpt2", "llama", "gemma4", "bert"][usize::from(choice % 4)]);
    metadata.set(
        "tokenizer.ggml.pre",
        PreTokenizer::ALL[usize::from(choice / 4) % PreTokenizer::ALL.len()].names[0],
    );
    metadata.set("tokenizer.ggml.tokens", Array::of_strings(&tokens));
    metadata.set("tokenizer.ggml.merges", Array::of_strings(merges));
    metadata
        .set("tokenizer.ggml.token_type", Array::of_i32(traits.iter().map(|traits| i32::from(traits % 8))));
    metadata.set(
        "tokenizer.ggml.scores",
        Array::of_f32(traits.iter().map(|&traits| f32::from_bits(0x0101_0101 * u32::from(traits)))),
    );
    metadata.set(TRIM_KEYS[0], having(0x40));
    metadata.set(TRIM_KEYS[1], having(0x80));
    Tokenizer::new(&metadata).map(|tokenizer| exercise(&tokenizer, &text)).is_ok()
}

fn exercise(tokenizer: &Tokenizer, text: &str) {
    let plain = tokenizer.encode(text, false);
    for tokens in [&plain, &tokenizer.encode(text, true), &tokenizer.encode_document(text)] {
        tokenizer.decode(tokens).expect("tokens in the vocabulary");
    }
    let guard = tokenizer.guard(text, [].into_iter()).expect("a spare character");
    let guarded = tokenizer.encode_guarded(&guard.protect(text), Some(&guard));
    // A guard changes only the tokens that it reserves.
    let may_be_reserved = |token: &u32| {
        tokenizer.end_tokens().contains(token)
            || tokenizer.piece(*token).iter().any(|byte| b"<>".contains(byte))
    };
    assert!(guarded == plain || plain.iter().any(may_be_reserved));
}

pub fn template(source: &[u8]) -> bool {
    let messages = [
        json!({ "role": "user", "content": "Héllo <b>" }),
        json!({ "role": "assistant", "tool_calls": [{ "id": 1.5 }] }),
    ];
    let conversation = Conversation { messages: &messages, ..Default::default() };
    let template = ChatTemplate::new(&String::from_utf8_lossy(source));
    let text = template.and_then(|template| template.render(&conversation, ["<s>", "</s>"]));
    text.inspect_err(|error| assert_eq!(error.code, ErrorCode::Template)).is_ok()
}
