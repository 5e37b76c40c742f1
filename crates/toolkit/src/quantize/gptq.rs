//! Quantizes a matrix's rows, group by group, to minimize a quadratic error.
//!
//! With the whole Hessian this is GPTQ (Frantar et al., 2022, arXiv:2210.17323): each column compensates for the
//! errors of those before it, through the Cholesky factor of the Hessian. A group chooses its scale only when its
//! turn comes, after that compensation. With a diagonal Hessian it is importance-weighted rounding, and with the
//! identity it is round-to-nearest.

use faer::{Accum, MatMut, MatRef, Par, linalg::matmul::matmul};
use minnow_engine::{Result, format::SUB_BLOCK};

use crate::common::{
    float::{round_to_f16, safe_div},
    linalg::{Matrix, Workers, argsort_descending, cholesky, positive_median, vectorized},
    quant_types::{
        grid::{Grid, GroupCost, LANES, Lanes, lanes},
        packing::{Fields, SUB_MINS, SUB_SCALES},
    },
};

/// The loss `e · H · eᵀ` of an error `e` in a row of weights, with `H` in LDL form. See [`GroupCost`].
pub struct ErrorMetric {
    /// The columns in the order that they are quantized. Each aligned run of 16, and of 32, stays together.
    order: Vec<usize>,
    /// The diagonal factor, `[inputs]`, in that order.
    weights: Vec<f32>,
    /// The strictly lower triangular factor, `[inputs, inputs]`, in that order.
    feedback: Option<Matrix>,
    /// Losses are normalized. This turns one back into the units of the inputs' squares.
    pub unit: f32,
}

impl ErrorMetric {
    pub fn identity(columns: usize) -> Self {
        Self::diagonal(&vec![1.0; columns])
    }

    /// From an importance matrix: the mean square of each input channel.
    pub fn diagonal(mean_squares: &[f32]) -> Self {
        // A floor, so that a channel which was never active on the calibration text still counts.
        let typical = positive_median(mean_squares);
        let weights = mean_squares.iter().map(|square| square / typical + 0.01).collect();
        Self { order: (0..mean_squares.len()).collect(), weights, feedback: None, unit: typical }
    }

    /// From the Hessian, `[inputs, inputs]`. Columns with the largest activations go first (GPTQ's act-order),
    /// while most others can still compensate.
    pub fn from_hessian(hessian: &Matrix, damping: f32) -> Result<Self> {
        let mean_squares = hessian.diagonal();
        let size = hessian.columns;
        let sums =
            |run: usize, values: &[f32]| values.chunks(run).map(|run| run.iter().sum()).collect::<Vec<f32>>();
        let mut order = Vec::new();
        for part in
            argsort_descending(&sums(SUB_BLOCK, &mean_squares)).into_iter().map(|part| part * SUB_BLOCK)
        {
            for half in argsort_descending(&sums(16, &mean_squares[part..][..SUB_BLOCK]))
                .into_iter()
                .map(|half| part + 16 * half)
            {
                order.extend(
                    argsort_descending(&mean_squares[half..][..16]).into_iter().map(|column| half + column),
                );
            }
        }
        let factor = cholesky(hessian, &Vec::from_iter(order.iter().rev().copied()), damping)?;
        let lower = factor.L().reverse_rows_and_cols();
        let typical = positive_median(&mean_squares);
        let mut feedback = Matrix::zeros(size, size);
        for (column, row) in feedback.rows_mut().enumerate() {
            let coefficients = lower.col(column).iter().take(column);
            row.iter_mut()
                .zip(coefficients)
                .for_each(|(out, coefficient)| *out = coefficient / lower[(column, column)]);
        }
        let weights = (0..size).map(|at| lower[(at, at)].powi(2) / typical).collect();
        Ok(Self { order, weights, feedback: Some(feedback), unit: typical })
    }

    /// What an error costs in each column, once the later columns have compensated for it.
    pub fn column_weights(&self) -> Vec<f32> {
        let mut weights = vec![0.0; self.order.len()];
        self.order.iter().zip(&self.weights).for_each(|(&column, &weight)| weights[column] = weight);
        weights
    }
}

pub struct QuantizedRows {
    pub bytes: Vec<u8>,
    /// Each row's cost under the metric.
    pub losses: Vec<f32>,
}

pub struct Quantizer<'a> {
    pub grid: &'a Grid,
    pub metric: &'a ErrorMetric,
    /// AWQ's scales, `[inputs]`. Each column is multiplied by its own before it is quantized.
    pub channel_scales: &'a [f32],
}

/// Up to `LANES` rows, quantized but not yet packed.
struct Tile {
    /// `[column][lane]`.
    levels: Vec<Lanes>,
    /// The step and the minimum of each group.
    steps: Vec<[Lanes; 2]>,
    /// The scale of each super-block, and that of its minima. Empty for types that have no super-blocks.
    scales: Vec<[Lanes; 2]>,
    loss: Lanes,
}

impl Quantizer<'_> {
    /// `rows`: `[outputs, inputs]`.
    pub fn quantize(&self, rows: &Matrix, workers: &Workers) -> QuantizedRows {
        let tiles = workers.map(rows.values.chunks(LANES * rows.columns), |values| {
            let mut columns = vec![[0.0; LANES]; rows.columns];
            for (lane, row) in values.chunks(rows.columns).enumerate() {
                columns.iter_mut().zip(row).for_each(|(column, &value)| column[lane] = value);
            }
            let tile = vectorized(
                #[inline(always)]
                || self.quantize_tile(&columns),
            );
            let count = values.len() / rows.columns;
            (
                (0..count).flat_map(|lane| self.pack(&tile, lane)).collect::<Vec<_>>(),
                tile.loss[..count].to_vec(),
            )
        });
        let (bytes, losses): (Vec<_>, Vec<_>) = tiles.into_iter().unzip();
        QuantizedRows { bytes: bytes.concat(), losses: losses.concat() }
    }

    /// The cost of the group that starts at `first` in the metric's order, with the channel scales applied.
    fn cost(&self, first: usize) -> GroupCost {
        let ErrorMetric { order, weights, feedback, .. } = self.metric;
        let size = self.grid.format.shape.group_size;
        let channel_scale = |at: usize| self.channel_scales[order[first + at]];
        let mut cost =
            GroupCost { size, weights: [0.0; _], feedback: feedback.as_ref().map(|_| [[0.0; _]; _]) };
        for at in 0..size {
            cost.weights[at] = weights[first + at] / channel_scale(at).powi(2);
            if let (Some(all), Some(own)) = (feedback, &mut cost.feedback) {
                (0..at).for_each(|before| {
                    own[at][before] =
                        all.row(first + at)[first + before] * channel_scale(at) / channel_scale(before)
                });
            }
        }
        cost
    }

    /// The super-block scales, chosen so that the sub-block scales can reach the steps that the groups would choose
    /// without that constraint.
    #[inline(always)]
    fn block_scales(&self, columns: &[Lanes], [low, high]: [f32; 2]) -> Vec<[Lanes; 2]> {
        let shape = self.grid.format.shape;
        let order = &self.metric.order;
        let mut extremes = vec![[[0.0f32; LANES]; 2]; columns.len() / (shape.sub_blocks() * SUB_BLOCK)];
        for first in (0..columns.len()).step_by(shape.group_size) {
            let mut values = [[0.0; LANES]; SUB_BLOCK];
            for (values, &column) in values.iter_mut().zip(&order[first..][..shape.group_size]) {
                *values = lanes(|lane| columns[column][lane] * self.channel_scales[column]);
            }
            let fit = self.grid.search(&values, &GroupCost { feedback: None, ..self.cost(first) }, None);
            let block = &mut extremes[order[first] / (shape.sub_blocks() * SUB_BLOCK)];
            for (extreme, own) in block.iter_mut().zip([fit.step, fit.min]) {
                *extreme =
                    lanes(
                        |lane| if own[lane].abs() > extreme[lane].abs() { own[lane] } else { extreme[lane] },
                    );
            }
        }
        let factor = if low < 0.0 { low } else { high };
        extremes
            .iter()
            .map(|pair| pair.map(|extreme| lanes(|lane| round_to_f16(extreme[lane] / factor))))
            .collect()
    }

    #[inline(always)]
    fn quantize_tile(&self, columns: &[Lanes]) -> Tile {
        let shape = self.grid.format.shape;
        let width = columns.len();
        let mut tile = Tile {
            levels: vec![[0.0; LANES]; width],
            steps: vec![[[0.0; LANES]; 2]; width / shape.group_size],
            scales: Vec::new(),
            loss: [0.0; LANES],
        };
        if let Some(sub_scale_range) = self.grid.sub_scale_range {
            tile.scales = self.block_scales(columns, sub_scale_range);
        }
        let mut errors: Vec<Lanes> = Vec::with_capacity(width);
        for (first, order) in (0..).step_by(shape.group_size).zip(self.metric.order.chunks(shape.group_size))
        {
            let cost = self.cost(first);
            let mut compensation = [[0.0; LANES]; SUB_BLOCK];
            if let Some(feedback) = &self.metric.feedback {
                matmul(
                    MatMut::from_column_major_slice_mut(
                        compensation[..cost.size].as_flattened_mut(),
                        LANES,
                        cost.size,
                    ),
                    Accum::Replace,
                    MatRef::from_column_major_slice(errors.as_flattened(), LANES, first),
                    feedback.submatrix(first..first + cost.size, 0..first).transpose(),
                    1.0,
                    Par::Seq,
                );
            }
            // The target values: those that would cancel the earlier groups' errors, if this group had none of its
            // own.
            let mut values = [[0.0; LANES]; SUB_BLOCK];
            for (at, &column) in order.iter().enumerate() {
                let propagated = cost.propagated(at, &compensation);
                let channel_scale = self.channel_scales[column];
                compensation[at] = lanes(|lane| compensation[at][lane] * channel_scale - propagated[lane]);
                values[at] = lanes(|lane| columns[column][lane] * channel_scale + compensation[at][lane]);
            }
            let fit = self.grid.search(
                &values,
                &cost,
                tile.scales.get(order[0] / (shape.sub_blocks() * SUB_BLOCK)),
            );
            for (levels, &column) in fit.levels.iter().zip(order) {
                let stored = |lane: usize| fit.step[lane] * levels[lane] - fit.min[lane];
                errors.push(lanes(|lane| columns[column][lane] - stored(lane) / self.channel_scales[column]));
                tile.levels[column] = *levels;
            }
            tile.steps[order[0] / shape.group_size] = [fit.step, fit.min];
            tile.loss = lanes(|lane| tile.loss[lane] + fit.loss[lane]);
        }
        tile
    }

    fn pack(&self, tile: &Tile, lane: usize) -> Vec<u8> {
        let Grid { format, packing, codes, .. } = self.grid;
        let size = format.shape.sub_blocks() * SUB_BLOCK;
        let (mut bytes, mut fields): (_, Fields) = (vec![0; tile.levels.len() / size * format.bytes], [0; _]);
        let blocks = tile.levels.chunks(size).zip(tile.steps.chunks(size / format.shape.group_size));
        for (index, (out, (levels, steps))) in bytes.chunks_mut(format.bytes).zip(blocks).enumerate() {
            fields
                .iter_mut()
                .zip(levels)
                .for_each(|(field, level)| *field = codes[usize::from(level[lane] as i8 as u8)]);
            let scales = tile.scales.get(index).unwrap_or(&steps[0]);
            for (group, steps) in steps.iter().enumerate() {
                for (which, field) in [SUB_SCALES, SUB_MINS].into_iter().enumerate() {
                    fields[field + group] =
                        safe_div(steps[which][lane], scales[which][lane]).round() as i8 as u8;
                }
            }
            format.set_scales(out, scales[0][lane], scales[1][lane]);
            packing.pack(&fields, out);
        }
        bytes
    }
}

#[cfg(test)]
mod tests {
    use minnow_engine::random::Random;

    use super::*;
    use crate::common::{model_file::EncodedWeight, quant_types::mix::WRITABLE_TYPES};

    fn random_matrix(rows: usize, columns: usize, seed: u64) -> Matrix {
        let mut random = Random::new(seed);
        let roughly_normal = |_| (0..4).map(|_| random.uniform() as f32 - 0.5).sum();
        Matrix::new(columns, (0..rows * columns).map(roughly_normal).collect())
    }

    /// The loss that the search reports is that of the bytes, as the engine decodes them.
    #[test]
    fn every_type_packs_what_it_chose_and_gptq_lowers_the_error() {
        let workers = Workers::spawn(2);
        let mut weights = random_matrix(37, 256, 1);
        weights.row_mut(3).fill(0.0);
        weights.row_mut(4).fill(0.25);
        let inputs = workers.product(random_matrix(2000, 300, 2).view(), random_matrix(300, 256, 3).view());
        let hessian = workers.product(inputs.view().transpose(), inputs.view());
        let channel_scales: Vec<_> =
            random_matrix(1, 256, 4).values.iter().map(|x| (0.3 * x).exp()).collect();
        for kind in WRITABLE_TYPES {
            let grid = Grid::of(kind).unwrap();
            let [plain, full] =
                [ErrorMetric::identity(256), ErrorMetric::from_hessian(&hessian, 1e-5).unwrap()].map(
                    |metric| {
                        let rounded =
                            Quantizer { grid: &grid, metric: &metric, channel_scales: &channel_scales }
                                .quantize(&weights, &workers);
                        let mut error =
                            EncodedWeight { kind, bytes: rounded.bytes.into() }.decode(256, 0..37);
                        error.rows_mut().for_each(|row| {
                            row.iter_mut()
                                .zip(&channel_scales)
                                .for_each(|(x, channel_scale)| *x /= channel_scale)
                        });
                        error.add(-1.0, &weights);
                        let in_outputs = workers.product(error.view(), inputs.view().transpose());
                        let sums =
                            [rounded.losses, error.row_squared_norms(), in_outputs.row_squared_norms()];
                        sums.map(|values| values.iter().sum::<f32>())
                    },
                );
            assert!((plain[0] / plain[1] / 1.01 - 1.0).abs() < 0.002, "{kind:?} {plain:?}");
            assert!(
                (full[0] * positive_median(&hessian.diagonal()) / full[2] - 1.0).abs() < 0.002,
                "{kind:?} {full:?}"
            );
            assert!(full[2] < 0.75 * plain[2], "{kind:?} {plain:?} {full:?}");
            let square: f32 = weights.row_squared_norms().iter().sum();
            assert!(
                plain[1] / square < 3.0 / 4f32.powi(grid.format.shape.bits as i32),
                "{kind:?} {}",
                plain[1] / square
            );
        }
    }
}
