//! Layer ablation: measures how far the final hidden states move when each layer in turn is skipped.
//!
//! How much a layer changes the residual stream is a poor guide, since later layers build on some changes and
//! ignore others.

use minnow_engine::{Result, batch::Batch};
use minnow_native::Progress;

use crate::{
    calibrate::calibrator::token_weights,
    common::{
        linalg::{Matrix, Workers},
        model_file::SourceModel,
        segments::{
            RESIDUAL, Runner, SegmentedPlan,
            batches::{subsample, tokens_in},
        },
    },
};

/// The calibration tokens to use: few, since they run again for every layer.
const TOKENS: usize = 1024;

/// For each layer, the mean squared distance between the normalized final hidden states with and without it.
pub fn ablation_errors(
    original: &SourceModel,
    batches: &[Batch],
    workers: &Workers,
    progress: Progress,
) -> Result<Vec<f32>> {
    let segmented = SegmentedPlan::new(&original.spec);
    let batches = subsample(batches, TOKENS);
    let segments = &segmented.segments[..segmented.segments.len() - 1];
    // For each batch, the next segment's inputs: in the whole model, and without each layer so far.
    let mut whole = vec![Vec::<Matrix>::new(); batches.len()];
    let mut skipping = Vec::new();
    for (done, segment) in (0..).zip(segments) {
        progress("Trying without each layer", done, segments.len() as u64);
        if segment.layer == Some(skipping.len()) {
            skipping.push(whole.clone());
        }
        let mut runner =
            Runner::new(&segmented.plan, segment.ops.clone(), workers, |id| original.stored(id))?;
        for activations in skipping[..segment.layer.unwrap_or(0)].iter_mut().chain([&mut whole]) {
            runner.advance(segment, &batches, activations)?;
        }
        original.release();
    }
    let error = |activations: &Vec<Vec<Matrix>>| {
        // The residual stream is the first buffer, and so the first of any list of them.
        let errors = activations
            .iter()
            .zip(&whole)
            .map(|(own, whole)| normalized_distance(&own[RESIDUAL], &whole[RESIDUAL]));
        errors.sum::<f32>() / tokens_in(&batches) as f32
    };
    Ok(skipping.iter().map(error).collect())
}

/// The sum of squared distances between rows, once each has a length of 1.
fn normalized_distance(from: &Matrix, to: &Matrix) -> f32 {
    let [mut from, to] = [from, to].map(|rows| {
        let mut directions = rows.clone();
        directions.scale_rows(&token_weights(rows));
        directions
    });
    from.add(-1.0, &to);
    from.row_squared_norms().iter().sum()
}
