// The model's one-dimensional weights, such as norm weights and biases, in one binding.

// [all vectors' floats] `params` gives the offset of each vector, or NONE.
@group(0) @binding(#) var<storage, read> vectors: array<f32>;

fn vector_or(start: u32, index: u32, fallback: f32) -> f32 {
    if start == NONE {
        return fallback;
    }
    return vectors[start + index];
}
