#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let _ = minnow_fuzz::safetensors(bytes);
});
