//! The GGUF header reader: streaming, versions, truncation, limits and shard names.

use minnow_engine::{
    ErrorCode::*,
    gguf::{HeaderReader, Value, ValueType, read_header, shard_names, write_header},
};

use crate::support::{assert_refused, tiny_file, tiny_header};

#[test]
fn a_header_reads_back_from_pieces_of_any_size() {
    let mut header = tiny_header();
    for (index, kind) in
        [ValueType::I8, ValueType::I16, ValueType::I32, ValueType::I64].into_iter().enumerate()
    {
        header.metadata.set(&format!("negative.{index}"), Value::Int(-5, kind));
    }
    header.metadata.set("largest", Value::Int(u64::MAX.into(), ValueType::U64));
    header.metadata.set("double", Value::Float(0.1, ValueType::F64));
    let bytes = write_header(&mut header);
    for size in [1, 7, 4096, bytes.len()] {
        let mut reader = HeaderReader::new(1 << 40);
        let found = bytes.chunks(size).find_map(|piece| reader.feed(piece).unwrap());
        assert_eq!(found.as_ref(), Some(&header), "pieces of {size}");
    }
}

#[test]
fn version_2_is_read_and_others_are_named() {
    let with_version = |version: [u8; 4]| read_header(&[b"GGUF", &version, &tiny_file()[8..]].concat());
    assert_eq!(with_version([2, 0, 0, 0]), read_header(&tiny_file()));
    assert_refused(with_version([1, 0, 0, 0]), UnsupportedModel, "version 1");
    assert_refused(with_version([0, 0, 0, 3]), UnsupportedModel, "big-endian");
}

#[test]
fn other_files_are_named_for_what_they_are() {
    let files: [(&[u8], &str); 6] = [
        (b"", "empty"),
        (b"\xef\xbb\xbf\n<!DOCTYPE html>", "HTML"),
        (br#"{"error":"gated"}"#, "JSON"),
        (b"version https://git-lfs.github.com/spec/v1", "LFS"),
        (b"\x1f\x8b\x08", "gzip"),
        (b"\x10\0\0\0\0\0\0\0{\"a\"", "safetensors"),
    ];
    for (file, cause) in files {
        assert_refused(read_header(file), NotGguf, cause);
    }
}

#[test]
fn a_file_cut_anywhere_is_called_truncated() {
    let file = tiny_file();
    for end in (4..600).chain((600..file.len()).step_by(211)).chain([file.len() - 1]) {
        assert_refused(read_header(&file[..end]), CorruptModel, "truncated");
    }
}

#[test]
fn huge_counts_are_refused_before_anything_is_allocated() {
    let file = tiny_file();
    let key = b"tokenizer.ggml.tokens";
    let list_length = file.windows(key.len()).position(|window| window == key).unwrap() + key.len() + 8;
    // The tensor count, the key count, a key's length, a list's length and a string's length.
    for at in [8, 16, 24, list_length, list_length + 8] {
        for count in [1u64 << 31, 1 << 40, u64::MAX] {
            let mut damaged = file.clone();
            damaged[at..at + 8].copy_from_slice(&count.to_le_bytes());
            assert_eq!(read_header(&damaged).unwrap_err().code, CorruptModel, "{count} at {at}");
        }
    }
}

#[test]
fn headers_past_the_limits_are_refused_from_their_first_bytes() {
    // The file is large enough to hold whatever its header claims.
    let read = |tensors: u64, keys: u64, value: &[&[u8]]| {
        let start =
            [&b"GGUF\x03\0\0\0"[..], &tensors.to_le_bytes(), &keys.to_le_bytes(), b"\x01\0\0\0\0\0\0\0a"];
        HeaderReader::new(1 << 40).feed(&[start.concat(), value.concat(), vec![0; 64]].concat())
    };
    let [string, list] = [ValueType::String, ValueType::Array].map(|kind| (kind as u32).to_le_bytes());
    assert_eq!(read(65_536, 65_536, &[&string, &(127u64 << 20).to_le_bytes()]), Ok(None));
    assert_refused(read(0, 1, &[&string, &(128u64 << 20).to_le_bytes()]), CorruptModel, "limit of 128 MiB");
    assert_refused(read(65_537, 0, &[]), CorruptModel, "65537 tensors");
    assert_refused(read(0, 65_537, &[]), CorruptModel, "65537 keys");
    assert_refused(read(0, 1, &[&list, &list, &1u64.to_le_bytes()]), UnsupportedModel, "nested lists");
}

#[test]
fn any_shards_name_gives_the_names_of_all() {
    assert_eq!(
        shard_names("a/m-00002-of-00002.gguf"),
        ["a/m-00001-of-00002.gguf", "a/m-00002-of-00002.gguf"]
    );
    for alone in
        ["m.gguf", "m-00003-of-00002.gguf", "m-1-of-2.gguf", "m-00000-of-00002.gguf", "m-00001-of-00002.bin"]
    {
        assert_eq!(shard_names(alone), [alone]);
    }
}
