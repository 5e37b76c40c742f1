//! Sets the `lacks_*` cfgs, which mark a test `ignore` where the machine lacks what it needs: Rust's test
//! harness cannot skip a test that is already running. CI never sets them, so there a test whose input is
//! missing fails.

use std::{env, path::PathBuf};

fn main() {
    println!("cargo::rustc-check-cfg=cfg(lacks_data, lacks_gpu, lacks_subgroups)");
    for name in ["MINNOW_TEST_DATA", "MINNOW_TEST_LACKS", "MINNOW_TEST_STRICT"] {
        println!("cargo::rerun-if-env-changed={name}");
    }
    let default_folder = || PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("../../../shared/data");
    let data = env::var_os("MINNOW_TEST_DATA").map_or_else(default_folder, PathBuf::from);
    println!("cargo::rustc-env=TEST_DATA={}", data.display());
    println!("cargo::rerun-if-changed={}", data.display());
    if env::var_os("MINNOW_TEST_STRICT").is_some() {
        return;
    }
    // `npm test` finds out what the GPU has.
    let lacks = env::var("MINNOW_TEST_LACKS").unwrap_or_default();
    for need in lacks.split_terminator(',').chain((!data.exists()).then_some("data")) {
        println!("cargo::rustc-cfg=lacks_{need}");
    }
}
