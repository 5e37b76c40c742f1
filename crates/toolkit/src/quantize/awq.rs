//! AWQ, activation-aware weight quantization (Lin et al., 2023, arXiv:2306.00978). It scales up the salient input
//! channels of a linear layer before quantizing, and folds the inverse scales into the weights that produce those
//! channels.

use minnow_engine::{Result, format::TensorType, weights::Weight};

use super::gptq::{ErrorMetric, Quantizer};
use crate::{
    calibrate::linear_groups::ScaleFold,
    common::{
        linalg::{Matrix, Workers, median},
        model_file::EncodedWeight,
        quant_types::grid::Grid,
    },
};

/// The exponents to search. A channel's scale is a power of its error cost over its weights' mean square. If
/// quantization error were uniform noise, 0.25 would be best.
const EXPONENTS: [f32; 5] = [0.0, 0.1, 0.175, 0.25, 0.325];

/// Keeps block scales, and the values in the KV cache, well within f16's range.
const MAX_SCALE: f32 = 16.0;

/// Returns a scale for each input channel, `[inputs]`. It tries each exponent on sample rows of each matrix.
pub fn search_scales(
    fold: &ScaleFold,
    metric: &ErrorMetric,
    samples: &[(&Grid, Matrix)],
    workers: &Workers,
) -> Vec<f32> {
    let costs = metric.column_weights();
    let mut mean_squares = vec![0.0; costs.len()];
    for (_, rows) in samples {
        let row_weights = rows
            .row_squared_norms()
            .into_iter()
            .map(|square| (square * rows.row_count() as f32 + 1e-20).recip());
        rows.add_column_squares(row_weights, &mut mean_squares);
    }
    let mut pooled = vec![[0.0; 2]; fold.source(costs.len() - 1) + 1];
    for (column, (cost, square)) in costs.iter().zip(&mean_squares).enumerate() {
        let sums = &mut pooled[fold.source(column)];
        *sums = [sums[0] + cost, sums[1] + square];
    }
    let ratios: Vec<_> = pooled.iter().map(|[cost, square]| cost / (square + 1e-12)).collect();
    let typical = median(&ratios);
    let tried = EXPONENTS.map(|exponent| {
        let channel_scale = |column| {
            (ratios[fold.source(column)] / typical).powf(exponent).clamp(MAX_SCALE.recip(), MAX_SCALE)
        };
        let channel_scales: Vec<_> = (0..costs.len()).map(channel_scale).collect();
        // Logarithms, so that a matrix of large weights does not dominate the others.
        let loss = |(grid, rows): &(&Grid, Matrix)| {
            (Quantizer { grid, metric, channel_scales: &channel_scales }
                .quantize(rows, workers)
                .losses
                .iter()
                .sum::<f32>()
                + 1e-30)
                .ln()
        };
        (samples.iter().map(loss).sum::<f32>(), channel_scales)
    });
    tried.into_iter().reduce(|best, next| if next.0 < best.0 { next } else { best }).unwrap_or_default().1
}

/// Divides the outputs of one of `fold`'s weights by the channel scales. A quantized matrix keeps its codes, and
/// only its block scales change.
pub fn fold_inverse_scales(
    fold: &ScaleFold,
    channel_scales: &[f32],
    weight: Weight,
    stored: &EncodedWeight,
) -> Result<EncodedWeight<'static>> {
    let mut factors = vec![1.0; if weight.is_matrix { weight.rows } else { weight.columns }];
    channel_scales
        .iter()
        .enumerate()
        .for_each(|(column, channel_scale)| factors[fold.source(column)] = channel_scale.recip());
    let Some(format) = stored.kind.format() else {
        let mut matrix = stored.decode(weight.columns, 0..weight.rows);
        matrix.columns = matrix.values.len() / factors.len();
        matrix.scale_rows(&factors);
        return EncodedWeight::encode(
            if weight.is_matrix { stored.kind } else { TensorType::F32 },
            &matrix.values,
        );
    };
    let mut bytes = stored.bytes.to_vec();
    for (row, factor) in bytes.chunks_mut(stored.kind.bytes(weight.columns)).zip(factors) {
        for block in row.chunks_mut(format.bytes) {
            let [scale, min_scale] = format.scale_bits(block).map(|bits| format.scale_to_f32(bits) * factor);
            format.set_scales(block, scale, min_scale);
        }
    }
    Ok(EncodedWeight { kind: stored.kind, bytes: bytes.into() })
}
