// Any activation, from its curve's five numbers. The exponent is limited, since an overflow has no defined value.

fn activate(x: vec4f) -> vec4f {
    let inner = x * (shape.cubic * x * x + shape.linear_term);
    return (shape.slope * x + shape.height) / (1.0 + exp(min(-inner, vec4f(80.0)))) + shape.floor_term;
}
