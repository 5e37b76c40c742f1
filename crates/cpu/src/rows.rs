//! Shares out work that goes row by row.

use minnow_engine::activation::Activation;

use crate::{Isa, Pool, kernels::rowwise::Activate, memory::Rows};

/// Fewer rows than this are not worth handing to another thread.
pub const ROW_GRAIN: usize = 2;

/// The padded rows of `target` are shared out. `body` gets each with its number.
pub fn for_rows(pool: &mut Pool, rows: usize, target: &Rows, body: &(dyn Fn(usize, &mut [f32]) + Sync)) {
    pool.for_each(rows, ROW_GRAIN, &|rows, _| {
        // SAFETY: each row goes to one thread, and the pool runs nothing else meanwhile.
        rows.for_each(|row| body(row, unsafe { target.row_mut(row) }));
    });
}

/// The same, with that row of `source` too.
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

/// `times` is a buffer and the first of its columns to use.
pub fn activate(
    isa: Isa,
    pool: &mut Pool,
    rows: usize,
    target: &Rows,
    activation: Activation,
    times: Option<(&Rows, usize)>,
) {
    // SAFETY: this kernel works on slices.
    let run = |values: &mut [f32], times: Option<&[f32]>| unsafe {
        isa.run(Activate { values, curve: activation.curve(), times });
        values[target.width..].fill(0.0);
    };
    match times {
        Some((times, first)) => {
            for_row_pairs(pool, rows, target, times, &|values, times| run(values, Some(&times[first..])))
        }
        None => for_rows(pool, rows, target, &|_, values| run(values, None)),
    }
}
