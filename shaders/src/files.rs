//! The WGSL files, as string constants.
//!
//! They end up in the wasm module that a page fetches, so their comment lines, blank lines and indentation are
//! stripped at compile time.

macro_rules! files {
    ($($name:ident = $file:literal,)+) => {
        /// Changes whenever any of the files does.
        pub const DIGEST: u64 = digest(&[$($name),+]);
        $(pub const $name: &str = {
            const SOURCE: &[u8] = include_bytes!(concat!("../", $file, ".wgsl"));
            const STRIPPED: ([u8; SOURCE.len()], usize) = strip(SOURCE);
            // A copy of the exact length, so that the unused end of the array is not embedded.
            const BYTES: [u8; STRIPPED.1] = *STRIPPED.0.first_chunk().unwrap();
            match str::from_utf8(&BYTES) {
                Ok(text) => text,
                Err(_) => panic!("a WGSL file is not UTF-8"),
            }
        };)+
    };
}

files! {
    FLASH_ATTENTION = "attention/flash_attention",
    KV_CACHE = "attention/kv_cache",
    KV_CACHE_F16 = "attention/kv_cache_f16",
    KV_CACHE_QUANT = "attention/kv_cache_quant",
    KV_SPLITS = "attention/kv_splits",
    MERGE_SPLITS = "attention/merge_splits",
    ROPE_KV_WRITE = "attention/rope_kv_write",
    ACTIVATION = "common/activation",
    BATCH = "common/batch",
    ELEMENTWISE = "common/elementwise",
    EMBED = "common/embed",
    GATHER_ROWS = "common/gather_rows",
    MATH = "common/math",
    MERGE_EMBEDDINGS = "common/merge_embeddings",
    NO_SUBGROUPS = "common/no_subgroups",
    NORM = "common/norm",
    REDUCE = "common/reduce",
    ROWS = "common/rows",
    SUBGROUPS = "common/subgroups",
    VECTORS = "common/vectors",
    FLOAT = "formats/float",
    MATRIX = "formats/matrix",
    QUANT = "formats/quant",
    DOT_FLOAT = "matmul/dot_float",
    DOT_INT8 = "matmul/dot_int8",
    EPILOGUE = "matmul/epilogue",
    LORA_ADD = "matmul/lora_add",
    MATMUL = "matmul/matmul",
    MATVEC = "matmul/matvec",
    MOE_COMBINE = "matmul/moe_combine",
    MOE_GROUP = "matmul/moe_group",
    MOE_ROUTER = "matmul/moe_router",
    PREPARE_INPUT = "matmul/prepare_input",
    CONV1D = "recurrent/conv1d",
    GATED_DELTA_NET = "recurrent/gated_delta_net",
    SELECTIVE_SCAN = "recurrent/selective_scan",
    SEQUENCES = "recurrent/sequences",
    WKV7 = "recurrent/wkv7",
    ARGMAX = "sampling/argmax",
    SAMPLE = "sampling/sample",
    TOP_K = "sampling/top_k",
}

/// FNV-1a.
const fn digest(mut files: &[&str]) -> u64 {
    let mut hash = 0xcbf2_9ce4_8422_2325_u64;
    while let [file, later @ ..] = files {
        let mut bytes = file.as_bytes();
        while let [byte, rest @ ..] = bytes {
            hash = (hash ^ *byte as u64).wrapping_mul(0x0100_0000_01b3);
            bytes = rest;
        }
        files = later;
    }
    hash
}

/// Copies `source` without its comment lines, blank lines and indentation. Returns the copy and its length.
const fn strip<const N: usize>(mut source: &[u8]) -> ([u8; N], usize) {
    let mut out = [0; N];
    let mut length = 0;
    while !source.is_empty() {
        source = source.trim_ascii_start();
        let is_comment = matches!(source, [b'/', b'/', ..]);
        while let [byte, rest @ ..] = source {
            source = rest;
            if !is_comment {
                out[length] = *byte;
                length += 1;
            }
            if *byte == b'\n' {
                break;
            }
        }
    }
    (out, length)
}
