//! Hugging Face Hub names (`hf:owner/repo`), and the handling of signed and sharded URLs.

use minnow_engine::{ErrorCode::*, Result};
use minnow_runtime::{
    hub::{HubFile, HubName},
    urls::{shard_urls, without_secrets, without_signature},
};

use serde_json::json;

use crate::support::assert_refused;

const HUB: &str = "https://hub.example";

const FILES: &[&str] = &[
    "README.md",
    "mmproj-F16.gguf",
    "M-F16.gguf",
    "M-BF16.gguf",
    "M-Q4_0_4_4.gguf",
    "m.q4_0.gguf",
    "M-Q4_K_M.gguf",
    "Q8_0/M 1-00001-of-00002.gguf",
    "Q8_0/M 1-00002-of-00002.gguf",
    "../M-Q6_K.gguf",
];

fn urls(name: &str, files: &[&str]) -> Result<Vec<String>> {
    let name = HubName::parse(name)?.unwrap();
    let siblings: Vec<_> = files.iter().map(|file| json!({ "rfilename": file })).collect();
    let listing = name.listing(HUB, &json!({ "sha": "abc123", "siblings": siblings }).to_string())?;
    let relative =
        |file: &HubFile| file.url.strip_prefix("https://hub.example/o/r/resolve/abc123/").unwrap().into();
    Ok(listing.choose(&name.choice)?.into_iter().map(relative).collect())
}

#[test]
fn names_choose_the_right_files() {
    let shards = ["Q8_0/M%201-00001-of-00002.gguf", "Q8_0/M%201-00002-of-00002.gguf"];
    assert_eq!(urls("hf:o/r", FILES).unwrap(), ["M-Q4_K_M.gguf"]);
    assert_eq!(urls("hf:o/r:Q4_0", FILES).unwrap(), ["m.q4_0.gguf"]);
    assert_eq!(urls("hf:o/r", &["M-F16.gguf", "M-Q1_0.gguf"]).unwrap(), ["M-Q1_0.gguf"]);
    assert_eq!(urls("hf:o/r:Q1_0", &["M-TQ1_0.gguf", "Model-Q1_0.gguf"]).unwrap(), ["Model-Q1_0.gguf"]);
    assert_eq!(urls("hf:o/r:mmproj", FILES).unwrap(), ["mmproj-F16.gguf"]);
    assert_eq!(
        urls("hf:o/r:mmproj", &["mmproj-M-f16.gguf", "mmproj-M-Q8_0.gguf"]).unwrap(),
        ["mmproj-M-Q8_0.gguf"]
    );
    assert_refused(urls("hf:o/r:mmproj", &["M-F16.gguf"]), InvalidArgument, "has no projector");
    assert_eq!(urls("hf:o/r@v1.0:f16", FILES).unwrap(), ["M-F16.gguf"]);
    assert_eq!(urls("hf:o/r:Q8_0", FILES).unwrap(), shards);
    assert_eq!(urls("hf:o/r@main/Q8_0/M 1-00002-of-00002.gguf", FILES).unwrap(), shards);
    assert_eq!(urls("hf:o/r", &["only.gguf"]).unwrap(), ["only.gguf"]);
    assert!(HubName::parse("hf:o/r@v2").unwrap().unwrap().listing_url(HUB).contains("/o/r/revision/v2?"));
}

#[test]
fn an_unknown_name_lists_the_available_files() {
    assert_refused(urls("hf:o/r:Q6_K", FILES), InvalidArgument, "it has M-F16.gguf");
    assert_refused(urls("hf:o/r:Q4_K", FILES), InvalidArgument, "no Q4_K");
    assert_refused(urls("hf:o/r", &["model.safetensors"]), InvalidArgument, "minnow convert");
    for malformed in ["hf:", "hf:o", "hf:o/", "hf:../r", "hf:o/r?x", "hf:o/r@", "hf:o/r:"] {
        assert_refused(HubName::parse(malformed), InvalidArgument, "hf:owner/repo");
    }
    assert_refused(HubName::parse("hf:o/r").unwrap().unwrap().listing(HUB, "<html>"), Http, "not a list");
}

#[test]
fn whisper_cpps_files_are_named_by_their_model() {
    let files = ["ggml-base.bin", "ggml-base.en.bin", "ggml-base-q8_0.bin", "ggml-base-encoder.mlmodelc.zip"];
    assert_eq!(urls("hf:o/r/ggml-base.en.bin", &files).unwrap(), ["ggml-base.en.bin"]);
    assert_eq!(urls("hf:o/r:base", &files).unwrap(), ["ggml-base.bin"]);
    assert_eq!(urls("hf:o/r:base-Q8_0", &files).unwrap(), ["ggml-base-q8_0.bin"]);
    assert_eq!(urls("hf:o/r", &["pytorch_model.bin", "ggml-model.bin"]).unwrap(), ["ggml-model.bin"]);
    assert_eq!(urls("hf:o/r", &["ggml-model.bin", "m.gguf"]).unwrap(), ["m.gguf"]);
    assert_refused(urls("hf:o/r", &files), InvalidArgument, "name one of the files in o/r: ggml-base.bin");
    assert_refused(urls("hf:o/r:Q8_0", &files), InvalidArgument, "no Q8_0; it has ggml-base.bin");
}

#[test]
fn a_draft_head_is_never_the_model() {
    for head in ["MTP/mtp-x-Q4_0.gguf", "eagle3-x-Q4_0.gguf", "a/DFlash-x-Q4_0.gguf", "MTP/x-Q4_0.gguf"] {
        let files = [head, "x-UD-Q4_K_XL.gguf"];
        assert_eq!(urls("hf:o/r", &files).unwrap(), ["x-UD-Q4_K_XL.gguf"]);
        assert_refused(urls("hf:o/r:Q4_0", &files), InvalidArgument, "no Q4_0; it has x-UD");
    }
    // This is a full model that includes multi-token prediction (MTP) layers.
    assert_eq!(urls("hf:o/r:Q4_0", &["x-MTP-Q4_0.gguf"]).unwrap(), ["x-MTP-Q4_0.gguf"]);
}

#[test]
fn only_a_complete_url_signature_is_left_out_of_a_cache_key() {
    let signatures = [
        "X-Amz-Algorithm=a&X-Amz-Credential=b&X-Amz-Date=c&X-Amz-Expires=d&X-Amz-SignedHeaders=e&X-Amz-Signature=f",
        "X-Goog-Algorithm=a&X-Goog-Credential=b&X-Goog-Date=c&X-Goog-Expires=d&X-Goog-Signature=f",
        "AWSAccessKeyId=a&Expires=1&Signature=b&x-amz-security-token=c",
        "GoogleAccessId=a&Expires=1&Signature=b",
        "Expires=1&Signature=a&Key-Pair-Id=b",
        "Policy=a&Signature=b&Key-Pair-Id=c",
        "Expires=1&KeyName=a&Signature=b",
        "sp=r&st=1&se=2&spr=https&sv=3&sr=b&sig=a",
    ];
    for signature in signatures {
        assert_eq!(without_signature(&format!("/m?{signature}")), "/m");
        assert_eq!(without_signature(&format!("/m?size=1&{signature}&token=a")), "/m?size=1&token=a");
    }
    for query in
        ["token=a", "sig=a", "policy=a", "Expires=1&Signature=a", "sv=1&sig=a", "x-amz-meta-file=a", ""]
    {
        assert_eq!(without_signature(&format!("/m?{query}")), format!("/m?{query}"));
    }
}

#[test]
fn a_url_is_shown_without_its_secrets() {
    assert_eq!(without_secrets("https://me:p@ss@host:1/a@b.gguf?key=c@d#e"), "https://host:1/a@b.gguf");
}

#[test]
fn shards_keep_their_query() {
    assert_eq!(
        shard_urls("/m-00002-of-00002.gguf?a=b.c"),
        ["/m-00001-of-00002.gguf?a=b.c", "/m-00002-of-00002.gguf?a=b.c"]
    );
}
