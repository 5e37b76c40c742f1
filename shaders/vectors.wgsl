// Every gain, bias and other small weight of the model, in one binding.

@group(0) @binding(#) var<storage, read> vectors: array<f32>;

fn vector_or(start: u32, index: u32, absent: f32) -> f32 {
    if start == ABSENT {
        return absent;
    }
    return vectors[start + index];
}
