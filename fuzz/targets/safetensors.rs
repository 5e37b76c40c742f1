#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| _ = minnow_fuzz::safetensors(bytes));
