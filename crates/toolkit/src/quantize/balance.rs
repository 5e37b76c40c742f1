//! AWQ: scales up the columns whose errors cost most, and scales down what makes their inputs.

use minnow_engine::{Result, format::TensorType, weights::Weight};

use super::{
    grid::Grid,
    round::{Metric, Rounder},
};
use crate::{
    math::{Matrix, Workers, median},
    original::Stored,
    pass::Fold,
};

/// Powers of a column's cost over its weights' mean square. Were errors even noise, a quarter would be best.
const POWERS: [f32; 5] = [0.0, 0.1, 0.175, 0.25, 0.325];

/// Keeps scales, and cached values, well inside f16.
const MAX_GAIN: f32 = 16.0;

/// Chooses a gain for each column, by rounding some rows of each matrix with a few of them.
pub fn gains(fold: &Fold, metric: &Metric, samples: &[(&Grid, Matrix)], workers: &Workers) -> Vec<f32> {
    let costs = metric.column_weights();
    let mut energies = vec![0.0; costs.len()];
    for (_, rows) in samples {
        let shares =
            rows.row_energies().into_iter().map(|energy| (energy * rows.height() as f32 + 1e-20).recip());
        rows.add_column_energies(shares, &mut energies);
    }
    let mut pooled = vec![[0.0; 2]; fold.source(costs.len() - 1) + 1];
    for (column, (cost, energy)) in costs.iter().zip(&energies).enumerate() {
        let sums = &mut pooled[fold.source(column)];
        *sums = [sums[0] + cost, sums[1] + energy];
    }
    let ratios: Vec<_> = pooled.iter().map(|[cost, energy]| cost / (energy + 1e-12)).collect();
    let typical = median(&ratios);
    let tried = POWERS.map(|power| {
        let gain =
            |column| (ratios[fold.source(column)] / typical).powf(power).clamp(MAX_GAIN.recip(), MAX_GAIN);
        let gains: Vec<_> = (0..costs.len()).map(gain).collect();
        // Logarithms, so that a matrix of large weights does not outvote the others.
        let loss = |(grid, rows): &(&Grid, Matrix)| {
            (Rounder { grid, metric, gains: &gains }.round(rows, workers).losses.iter().sum::<f32>() + 1e-30)
                .ln()
        };
        (samples.iter().map(loss).sum::<f32>(), gains)
    });
    tried.into_iter().reduce(|best, next| if next.0 < best.0 { next } else { best }).unwrap_or_default().1
}

/// Divides what one of a fold's weights gives by the gains. A rounded matrix keeps its codes.
pub fn divide(fold: &Fold, gains: &[f32], weight: Weight, stored: &Stored) -> Result<Stored<'static>> {
    let mut factors = vec![1.0; if weight.is_matrix { weight.rows } else { weight.columns }];
    gains.iter().enumerate().for_each(|(column, gain)| factors[fold.source(column)] = gain.recip());
    let Some(format) = stored.kind.format() else {
        let mut matrix = stored.decode(weight.columns, 0..weight.rows);
        matrix.columns = matrix.values.len() / factors.len();
        matrix.scale_rows(&factors);
        return Stored::encode(if weight.is_matrix { stored.kind } else { TensorType::F32 }, &matrix.values);
    };
    let mut bytes = stored.bytes.to_vec();
    for (row, factor) in bytes.chunks_mut(stored.kind.bytes(weight.columns)).zip(factors) {
        for block in row.chunks_mut(format.bytes) {
            let [scale, min_scale] = format.short_scales(block).map(|short| format.widen(short) * factor);
            format.set_scales(block, scale, min_scale);
        }
    }
    Ok(Stored { kind: stored.kind, bytes: bytes.into() })
}
