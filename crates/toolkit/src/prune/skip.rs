//! Measures what a model's last residual stream loses when one layer is skipped.
//!
//! How much a layer changes the stream says too little: later layers build on some changes, and ignore others.

use minnow_engine::{Result, backend::Batch};

use crate::{
    Progress,
    math::{Matrix, Workers},
    original::Original,
    pass::{Pass, RESIDUAL, Runner, thinned, tokens_in, walk::token_weights},
};

/// Few, since each of them runs again for every layer.
const TOKENS: usize = 1024;

/// For each layer, the squared change in a token's direction.
pub fn skipping_errors(
    original: &Original,
    batches: &[Batch],
    workers: &Workers,
    progress: Progress,
) -> Result<Vec<f32>> {
    let (pass, batches) = (Pass::new(&original.spec), thinned(batches, TOKENS));
    let segments = &pass.segments[..pass.segments.len() - 1];
    // For each batch, the next segment's inputs: in the whole model, and without each layer so far.
    let (mut whole, mut skipping) = (vec![Vec::<Matrix>::new(); batches.len()], Vec::new());
    for (done, segment) in (0..).zip(segments) {
        progress("Trying without each layer", done, segments.len() as u64);
        if segment.layer == Some(skipping.len()) {
            skipping.push(whole.clone());
        }
        let mut runner = Runner::new(&pass.plan, segment.ops.clone(), workers, |id| original.stored(id))?;
        for stream in skipping[..segment.layer.unwrap_or(0)].iter_mut().chain([&mut whole]) {
            runner.advance(segment, &batches, stream)?;
        }
        original.release();
    }
    let error = |stream: &Vec<Vec<Matrix>>| {
        // The residual stream is the first buffer, and so the first of any list of them.
        let errors = stream.iter().zip(&whole).map(|(own, whole)| turn(&own[RESIDUAL], &whole[RESIDUAL]));
        errors.sum::<f32>() / tokens_in(&batches) as f32
    };
    Ok(skipping.iter().map(error).collect())
}

/// The sum of squared distances between rows, once each has a length of 1.
fn turn(from: &Matrix, to: &Matrix) -> f32 {
    let [mut from, to] = [from, to].map(|rows| {
        let mut directions = rows.clone();
        directions.scale_rows(&token_weights(rows));
        directions
    });
    from.add(-1.0, &to);
    from.row_energies().iter().sum()
}
