//! The fuzz targets: invariants that must hold for any input. Each function returns whether the input was
//! accepted.
//!
//! The native tests run them too, on deterministic mutations of valid inputs.

use minnow_engine::{
    ErrorCode,
    gguf::{Array, HeaderReader, Metadata, read_header, write_header},
    tokenizer::{PreTokenizer, TRIM_KEYS, Tokenizer, WhisperTokens},
};
use minnow_runtime::{ChatTemplate, Conversation};
use serde_json::json;

/// Also whisper.cpp's files, which the same reader takes.
pub fn gguf(file: &[u8]) -> bool {
    let whole = read_header(file);
    let mut reader = HeaderReader::new(file.len() as u64);
    let in_pieces = loop {
        let wanted = reader.wanted();
        let piece = &file[wanted.start as usize..wanted.end.min(wanted.start + 64) as usize];
        if let Some(outcome) = reader.feed(piece).transpose() {
            break outcome;
        }
    };
    // A download must not refuse what a load would take.
    let from_start = HeaderReader::new(HeaderReader::UNKNOWN_SIZE).feed(file);
    assert!(whole.is_err() || from_start.is_ok());
    let mut header = match whole {
        Ok(header) => header,
        Err(error) => {
            assert!(matches!(
                error.code,
                ErrorCode::NotGguf | ErrorCode::CorruptModel | ErrorCode::UnsupportedModel
            ));
            assert!(in_pieces.is_err());
            return false;
        }
    };
    assert!(header.tensors.iter().all(|tensor| tensor.offset + tensor.bytes <= file.len() as u64));
    let mut in_pieces = in_pieces.expect("the same header");
    assert_eq!(in_pieces.tensors, header.tensors);
    // Compare them as bytes, since a value may be NaN.
    assert_eq!(write_header(&mut in_pieces), write_header(&mut header));
    if let Ok(tokenizer) = Tokenizer::new(&header.metadata) {
        check_encoding(&tokenizer, "<s> Some text, é 小\n");
        drop(WhisperTokens::find(&tokenizer));
    }
    true
}

pub fn safetensors(file: &[u8]) -> bool {
    let Ok(tensors) = minnow_toolkit::convert::safetensors::read(file) else { return false };
    for (_, tensor) in tensors {
        let values =
            usize::try_from(tensor.shape.iter().product::<u64>()).expect("values that are in the file");
        assert!(values > 0 && !tensor.shape.is_empty());
        assert_eq!(tensor.bytes.len(), tensor.kind.bytes(values));
    }
    true
}

/// The first byte chooses the tokenizer. The rest is fields separated by 0xFF: a text, and then tokens, each
/// after a byte of flags that gives its type and its score. Every way to cut a token in two is a BPE merge.
pub fn tokenizer(bytes: &[u8]) -> bool {
    let Some((&choice, rest)) = bytes.split_first() else { return false };
    let mut fields = rest.split(|&byte| byte == 0xff);
    let text = String::from_utf8_lossy(fields.next().unwrap_or_default());
    let (flags, tokens): (Vec<u8>, Vec<_>) = fields.filter_map(<[u8]>::split_first).unzip();
    let merges = tokens
        .iter()
        .flat_map(|token| (1..token.len().min(16)).map(|at| [&token[..at], b" ", &token[at..]].concat()));
    let tokens_with_flag =
        |bit: u8| Array::of_i32((0..).zip(&flags).filter(|(_, flags)| *flags & bit != 0).map(|(id, _)| id));
    let mut metadata = Metadata::default();
    metadata.set(
        "tokenizer.ggml.model",
        ["gpt2", "llama", "gemma4", "bert", "t5", "rwkv"][usize::from(choice % 6)],
    );
    metadata.set(
        "tokenizer.ggml.pre",
        PreTokenizer::ALL[usize::from(choice / 6) % PreTokenizer::ALL.len()].names[0],
    );
    metadata.set("tokenizer.ggml.tokens", Array::of_strings(&tokens));
    metadata.set("tokenizer.ggml.merges", Array::of_strings(merges));
    metadata.set("tokenizer.ggml.token_type", Array::of_i32(flags.iter().map(|flags| i32::from(flags % 8))));
    metadata.set(
        "tokenizer.ggml.scores",
        Array::of_f32(flags.iter().map(|&flags| f32::from_bits(0x0101_0101 * u32::from(flags)))),
    );
    metadata.set(TRIM_KEYS[0], tokens_with_flag(0x40));
    metadata.set(TRIM_KEYS[1], tokens_with_flag(0x80));
    Tokenizer::new(&metadata).map(|tokenizer| check_encoding(&tokenizer, &text)).is_ok()
}

fn check_encoding(tokenizer: &Tokenizer, text: &str) {
    let plain = tokenizer.encode(text, false);
    for tokens in [&plain, &tokenizer.encode(text, true), &tokenizer.encode_document(text)] {
        tokenizer.decode(tokens).expect("tokens in the vocabulary");
    }
    let guard = tokenizer.guard(text, [].into_iter()).expect("a spare character");
    let guarded = tokenizer.encode_guarded(&guard.protect(text), Some(&guard));
    // The guard against special-token injection may change only the tokens that it reserves.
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
