//! Rounds rows to a grid, group by group. With a full metric each group makes up for the errors of those
//! before it, which is GPTQ; and each chooses its scale only when its turn comes.

use faer::{Accum, MatMut, MatRef, Par, linalg::matmul::matmul};
use minnow_engine::{Result, format::PART};

use super::{
    grid::{Cost, Grid, LANES, Lanes, lanes, over, to_half},
    packing::{FACTORS, Fields, MIN_FACTORS},
};
use crate::math::{Matrix, Workers, cholesky, ranked, typical_energy, vectorised};

/// What an error in a row of weights costs. See [`Cost`].
pub struct Metric {
    /// The columns in the order that they are rounded. Each 16, and each 32, stay together.
    order: Vec<usize>,
    /// These two are in that order.
    weights: Vec<f32>,
    feedback: Option<Matrix>,
    /// What a loss of one is, in the units of the inputs' squares.
    pub unit: f32,
}

impl Metric {
    pub fn plain(columns: usize) -> Self {
        Self::diagonal(&vec![1.0; columns])
    }

    /// From the mean square of each input.
    pub fn diagonal(energies: &[f32]) -> Self {
        // A column that the calibration never used still counts a little.
        let typical = typical_energy(energies);
        let weights = energies.iter().map(|energy| energy / typical + 0.01).collect();
        Self { order: (0..energies.len()).collect(), weights, feedback: None, unit: typical }
    }

    /// From the inputs' Gram matrix. The columns that matter most go first, while most others can still help.
    pub fn full(gram: &Matrix, damping: f32) -> Result<Self> {
        let (energies, size) = (gram.diagonal(), gram.columns);
        let sums =
            |run: usize, values: &[f32]| values.chunks(run).map(|run| run.iter().sum()).collect::<Vec<f32>>();
        let mut order = Vec::new();
        for part in ranked(&sums(PART, &energies)).into_iter().map(|part| part * PART) {
            for half in ranked(&sums(16, &energies[part..][..PART])).into_iter().map(|half| part + 16 * half)
            {
                order.extend(ranked(&energies[half..][..16]).into_iter().map(|column| half + column));
            }
        }
        let factor = cholesky(gram, &Vec::from_iter(order.iter().rev().copied()), damping)?;
        let (lower, typical) = (factor.L().reverse_rows_and_cols(), typical_energy(&energies));
        let mut feedback = Matrix::zeros(size, size);
        for (column, row) in feedback.rows_mut().enumerate() {
            let shares = lower.col(column).iter().take(column);
            row.iter_mut().zip(shares).for_each(|(out, share)| *out = share / lower[(column, column)]);
        }
        let weights = (0..size).map(|at| lower[(at, at)].powi(2) / typical).collect();
        Ok(Self { order, weights, feedback: Some(feedback), unit: typical })
    }

    /// What an error costs in each column, once the later ones have made up for it.
    pub fn column_weights(&self) -> Vec<f32> {
        let mut weights = vec![0.0; self.order.len()];
        self.order.iter().zip(&self.weights).for_each(|(&column, &weight)| weights[column] = weight);
        weights
    }
}

pub struct Rounded {
    pub bytes: Vec<u8>,
    /// Each row's cost under the metric.
    pub losses: Vec<f32>,
}

pub struct Rounder<'a> {
    pub grid: &'a Grid,
    pub metric: &'a Metric,
    /// Each column is multiplied by this before it is stored.
    pub gains: &'a [f32],
}

/// Some rows, rounded but not yet packed.
struct Tile {
    /// For each column.
    levels: Vec<Lanes>,
    /// For each group, and for each block: the step or the scale, and the minimum or its scale.
    steps: Vec<[Lanes; 2]>,
    scales: Vec<[Lanes; 2]>,
    loss: Lanes,
}

impl Rounder<'_> {
    pub fn round(&self, rows: &Matrix, workers: &Workers) -> Rounded {
        let tiles = workers.map(rows.values.chunks(LANES * rows.columns), |values| {
            let mut columns = vec![[0.0; LANES]; rows.columns];
            for (lane, row) in values.chunks(rows.columns).enumerate() {
                columns.iter_mut().zip(row).for_each(|(column, &value)| column[lane] = value);
            }
            let tile = vectorised(
                #[inline(always)]
                || self.round_tile(&columns),
            );
            let count = values.len() / rows.columns;
            (
                (0..count).flat_map(|lane| self.pack(&tile, lane)).collect::<Vec<_>>(),
                tile.loss[..count].to_vec(),
            )
        });
        let (bytes, losses): (Vec<_>, Vec<_>) = tiles.into_iter().unzip();
        Rounded { bytes: bytes.concat(), losses: losses.concat() }
    }

    /// The cost of the group at `first` in the metric's order, once its columns have their gains.
    fn cost(&self, first: usize) -> Cost {
        let (Metric { order, weights, feedback, .. }, size) = (self.metric, self.grid.format.shape.group);
        let gain = |at: usize| self.gains[order[first + at]];
        let mut cost = Cost { size, weights: [0.0; _], feedback: feedback.as_ref().map(|_| [[0.0; _]; _]) };
        for at in 0..size {
            cost.weights[at] = weights[first + at] / gain(at).powi(2);
            if let (Some(all), Some(own)) = (feedback, &mut cost.feedback) {
                (0..at).for_each(|before| {
                    own[at][before] = all.row(first + at)[first + before] * gain(at) / gain(before)
                });
            }
        }
        cost
    }

    /// The scales that let each block's factors reach the steps that its groups would choose freely.
    #[inline(always)]
    fn block_scales(&self, columns: &[Lanes], [low, high]: [f32; 2]) -> Vec<[Lanes; 2]> {
        let (shape, order) = (self.grid.format.shape, &self.metric.order);
        let mut extremes = vec![[[0.0f32; LANES]; 2]; columns.len() / (shape.parts() * PART)];
        for first in (0..columns.len()).step_by(shape.group) {
            let mut values = [[0.0; LANES]; PART];
            for (values, &column) in values.iter_mut().zip(&order[first..][..shape.group]) {
                *values = lanes(|lane| columns[column][lane] * self.gains[column]);
            }
            let choice = self.grid.choose(&values, &Cost { feedback: None, ..self.cost(first) }, None);
            let block = &mut extremes[order[first] / (shape.parts() * PART)];
            for (extreme, own) in block.iter_mut().zip([choice.step, choice.min]) {
                *extreme =
                    lanes(
                        |lane| if own[lane].abs() > extreme[lane].abs() { own[lane] } else { extreme[lane] },
                    );
            }
        }
        let factor = if low < 0.0 { low } else { high };
        extremes
            .iter()
            .map(|pair| pair.map(|extreme| lanes(|lane| to_half(extreme[lane] / factor))))
            .collect()
    }

    #[inline(always)]
    fn round_tile(&self, columns: &[Lanes]) -> Tile {
        let (shape, width) = (self.grid.format.shape, columns.len());
        let mut tile = Tile {
            levels: vec![[0.0; LANES]; width],
            steps: vec![[[0.0; LANES]; 2]; width / shape.group],
            scales: Vec::new(),
            loss: [0.0; LANES],
        };
        if let Some(factors) = self.grid.factors {
            tile.scales = self.block_scales(columns, factors);
        }
        let mut errors: Vec<Lanes> = Vec::with_capacity(width);
        for (first, order) in (0..).step_by(shape.group).zip(self.metric.order.chunks(shape.group)) {
            let (cost, mut shifts) = (self.cost(first), [[0.0; LANES]; PART]);
            if let Some(feedback) = &self.metric.feedback {
                matmul(
                    MatMut::from_column_major_slice_mut(
                        shifts[..cost.size].as_flattened_mut(),
                        LANES,
                        cost.size,
                    ),
                    Accum::Replace,
                    MatRef::from_column_major_slice(errors.as_flattened(), LANES, first),
                    feedback.part(first..first + cost.size, 0..first).transpose(),
                    1.0,
                    Par::Seq,
                );
            }
            // The values that would cancel the earlier groups' errors, were there no rounding here.
            let mut values = [[0.0; LANES]; PART];
            for (at, &column) in order.iter().enumerate() {
                let (carried, gain) = (cost.carried(at, &shifts), self.gains[column]);
                shifts[at] = lanes(|lane| shifts[at][lane] * gain - carried[lane]);
                values[at] = lanes(|lane| columns[column][lane] * gain + shifts[at][lane]);
            }
            let choice = self.grid.choose(&values, &cost, tile.scales.get(order[0] / (shape.parts() * PART)));
            for (levels, &column) in choice.levels.iter().zip(order) {
                let stored = |lane: usize| choice.step[lane] * levels[lane] - choice.min[lane];
                errors.push(lanes(|lane| columns[column][lane] - stored(lane) / self.gains[column]));
                tile.levels[column] = *levels;
            }
            tile.steps[order[0] / shape.group] = [choice.step, choice.min];
            tile.loss = lanes(|lane| tile.loss[lane] + choice.loss[lane]);
        }
        tile
    }

    fn pack(&self, tile: &Tile, lane: usize) -> Vec<u8> {
        let Grid { format, packing, codes, .. } = self.grid;
        let size = format.shape.parts() * PART;
        let (mut bytes, mut fields): (_, Fields) = (vec![0; tile.levels.len() / size * format.bytes], [0; _]);
        let blocks = tile.levels.chunks(size).zip(tile.steps.chunks(size / format.shape.group));
        for (index, (out, (levels, steps))) in bytes.chunks_mut(format.bytes).zip(blocks).enumerate() {
            fields
                .iter_mut()
                .zip(levels)
                .for_each(|(field, level)| *field = codes[usize::from(level[lane] as i8 as u8)]);
            let scales = tile.scales.get(index).unwrap_or(&steps[0]);
            for (group, steps) in steps.iter().enumerate() {
                for (which, field) in [FACTORS, MIN_FACTORS].into_iter().enumerate() {
                    fields[field + group] = over(steps[which][lane], scales[which][lane]).round() as i8 as u8;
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
    use minnow_engine::generation::Random;

    use super::*;
    use crate::{original::Stored, quantize::mix::TYPES};

    fn noise(rows: usize, columns: usize, seed: u64) -> Matrix {
        let mut random = Random::new(seed);
        let bell = |_| (0..4).map(|_| random.unit() as f32 - 0.5).sum();
        Matrix::new(columns, (0..rows * columns).map(bell).collect())
    }

    /// The loss that the search reports is that of the bytes, as the engine decodes them.
    #[test]
    fn every_type_packs_what_it_chose_and_feedback_lowers_the_error() {
        let (workers, mut weights) = (Workers::spawn(2), noise(37, 256, 1));
        weights.row_mut(3).fill(0.0);
        weights.row_mut(4).fill(0.25);
        let inputs = workers.product(noise(2000, 300, 2).view(), noise(300, 256, 3).view());
        let gram = workers.product(inputs.view().transpose(), inputs.view());
        let gains: Vec<_> = noise(1, 256, 4).values.iter().map(|x| (0.3 * x).exp()).collect();
        for kind in TYPES {
            let grid = Grid::of(kind).unwrap();
            let [plain, full] = [Metric::plain(256), Metric::full(&gram, 1e-5).unwrap()].map(|metric| {
                let rounded =
                    Rounder { grid: &grid, metric: &metric, gains: &gains }.round(&weights, &workers);
                let mut error = Stored { kind, bytes: rounded.bytes.into() }.decode(256, 0..37);
                error.rows_mut().for_each(|row| row.iter_mut().zip(&gains).for_each(|(x, gain)| *x /= gain));
                error.add(-1.0, &weights);
                let in_outputs = workers.product(error.view(), inputs.view().transpose());
                let sums = [rounded.losses, error.row_energies(), in_outputs.row_energies()];
                sums.map(|values| values.iter().sum::<f32>())
            });
            assert!((plain[0] / plain[1] / 1.01 - 1.0).abs() < 0.002, "{kind:?} {plain:?}");
            assert!(
                (full[0] * typical_energy(&gram.diagonal()) / full[2] - 1.0).abs() < 0.002,
                "{kind:?} {full:?}"
            );
            assert!(full[2] < 0.75 * plain[2], "{kind:?} {plain:?} {full:?}");
            let energy: f32 = weights.row_energies().iter().sum();
            assert!(
                plain[1] / energy < 3.0 / 4f32.powi(grid.format.shape.bits as i32),
                "{kind:?} {}",
                plain[1] / energy
            );
        }
    }
}
