//! Parallel loops over the rows of a batch, for norms, RoPE and element-wise operations.

use minnow_engine::activation::Activation;

use crate::{
    Isa, Pool,
    kernels::rowwise::{Activate, Add},
    memory::Rows,
};

/// Fewer rows than this are not worth handing to another thread.
pub const ROW_GRAIN: usize = 2;

/// Calls `body` in parallel with the index and the padded values of each row of `target`.
pub fn for_rows(pool: &mut Pool, rows: usize, target: &Rows, body: &(dyn Fn(usize, &mut [f32]) + Sync)) {
    pool.for_each(rows, ROW_GRAIN, &|rows, _| {
        // SAFETY: each row goes to one thread, and the pool runs nothing else meanwhile.
        rows.for_each(|row| body(row, unsafe { target.row_mut(row) }));
    });
}

/// Like [`for_rows`], but `body` gets a row of `target` and the same row of `source`.
pub fn for_row_pairs(
    pool: &mut Pool,
    rows: usize,
    target: &Rows,
    source: &Rows,
    body: &(dyn Fn(&mut [f32], &[f32]) + Sync),
) {
    assert!(!std::ptr::eq(target, source), "the buffers must differ");
    // SAFETY: nothing writes the source meanwhile.
    for_rows(pool, rows, target, &|row, out| body(out, unsafe { source.row(row) }));
}

/// `target = activation(target) × multiplier`, as in SwiGLU. `multiplier` is a buffer and the first of its
/// columns to use.
pub fn activate(
    isa: Isa,
    pool: &mut Pool,
    rows: usize,
    target: &Rows,
    activation: Activation,
    multiplier: Option<(&Rows, usize)>,
) {
    // SAFETY: this kernel works on slices.
    let run = |values: &mut [f32], multiplier: Option<&[f32]>| unsafe {
        isa.run(Activate { values, coefficients: activation.coefficients(), multiplier });
        values[target.width..].fill(0.0);
    };
    match multiplier {
        Some((multiplier, first)) => for_row_pairs(pool, rows, target, multiplier, &|values, multiplier| {
            run(values, Some(&multiplier[first..]))
        }),
        None => for_rows(pool, rows, target, &|_, values| run(values, None)),
    }
}

/// Adds a bias, if there is one, to each row of `target`.
pub fn add_bias(isa: Isa, pool: &mut Pool, rows: usize, target: &Rows, bias: Option<&[f32]>) {
    let Some(bias) = bias else { return };
    // SAFETY: this kernel works on slices.
    for_rows(pool, rows, target, &|_, sum| unsafe { isa.run(Add { input: bias, factor: 1.0, sum }) });
}
