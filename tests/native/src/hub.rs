use minnow_engine::{ErrorCode::*, Result};
use minnow_runtime::{hub::HubName, shard_urls};
use serde_json::json;

use crate::support::assert_refused;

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
    let listing = name.listing(&json!({ "sha": "abc123", "siblings": siblings }).to_string())?;
    let relative = |file: &String| {
        listing.url(file).strip_prefix("https://huggingface.co/o/r/resolve/abc123/").unwrap().into()
    };
    Ok(listing.choose(&name.choice)?.iter().map(relative).collect())
}

#[test]
fn names_choose_the_right_files() {
    let shards = ["Q8_0/M%201-00001-of-00002.gguf", "Q8_0/M%201-00002-of-00002.gguf"];
    assert_eq!(urls("hf:o/r", FILES).unwrap(), ["M-Q4_K_M.gguf"]);
    assert_eq!(urls("hf:o/r:Q4_0", FILES).unwrap(), ["m.q4_0.gguf"]);
    assert_eq!(urls("hf:o/r@v1.0:f16", FILES).unwrap(), ["M-F16.gguf"]);
    assert_eq!(urls("hf:o/r:Q8_0", FILES).unwrap(), shards);
    assert_eq!(urls("hf:o/r@main/Q8_0/M 1-00002-of-00002.gguf", FILES).unwrap(), shards);
    assert_eq!(urls("hf:o/r", &["only.gguf"]).unwrap(), ["only.gguf"]);
    assert!(HubName::parse("hf:o/r@v2").unwrap().unwrap().listing_url().ends_with("/o/r/revision/v2"));
}

#[test]
fn wrong_names_say_what_there_is() {
    assert_refused(urls("hf:o/r:Q6_K", FILES), InvalidArgument, "it has M-F16.gguf");
    assert_refused(urls("hf:o/r:Q4_K", FILES), InvalidArgument, "no Q4_K");
    assert_refused(urls("hf:o/r", &["model.safetensors"]), InvalidArgument, "minnow convert");
    for malformed in ["hf:", "hf:o", "hf:o/", "hf:../r", "hf:o/r?x", "hf:o/r@", "hf:o/r:"] {
        assert_refused(HubName::parse(malformed), InvalidArgument, "hf:owner/repo");
    }
    assert_refused(HubName::parse("hf:o/r").unwrap().unwrap().listing("<html>"), Http, "not a list");
}

#[test]
fn a_token_goes_only_to_the_hub() {
    assert!(HubName::is_hub_url("https://huggingface.co/o/r"));
    assert!(!HubName::is_hub_url("https://huggingface.co.example/o/r"));
}

#[test]
fn shards_keep_their_query() {
    assert_eq!(
        shard_urls("/m-00002-of-00002.gguf?a=b.c"),
        ["/m-00001-of-00002.gguf?a=b.c", "/m-00002-of-00002.gguf?a=b.c"]
    );
}
