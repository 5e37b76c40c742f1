// Every activation (SiLU, GELU, squared ReLU, sigmoid, soft-capping, scaling), as one formula with six coefficients:
//
//   (square * x^2 + slope * x + height) * sigmoid(linear_term * x + cubic * x^3) + floor_term

// The exponent is clamped, since WGSL leaves the result of an overflow undefined.
fn activate(x: vec4f) -> vec4f {
    let inner = x * (params.cubic * x * x + params.linear_term);
    let polynomial = (params.square * x + params.slope) * x + params.height;
    return polynomial / (1.0 + exp(min(-inner, vec4f(80.0)))) + params.floor_term;
}
