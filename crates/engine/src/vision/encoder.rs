//! Runs an image encoder on a tile.
//!
//! The ViT, with a row for each patch, and the projector, with a row for each token, are separate
//! [stages](crate::encoder). DeepStack cuts the ViT wherever another projector reads it.

use alloc::{collections::BTreeMap, rc::Rc, vec, vec::Vec};
use core::{
    mem,
    task::{Poll, Waker, ready},
};

use super::{Projector, ProjectorType, Tile, VisionSpec};
use crate::{
    Result,
    encoder::{BackendFactory, StageOutput, StagePlan, Stages},
    ensure,
    format::TensorType,
    plan::EncoderStage,
    try_filled,
    weights::{WeightId, ensure_finite},
};

impl VisionSpec {
    /// A part of the ViT and then the projector that reads it: for each DeepStack layer, and for the last layer.
    /// `max_tokens` is the most for any picture.
    pub fn stage_plans(&self, max_tokens: usize) -> Vec<StagePlan> {
        let mut weights = self.weights.clone();
        if let Some(weight) = self.transposed().map(|id| &mut weights[id]) {
            mem::swap(&mut weight.rows, &mut weight.columns);
        }
        let square = self.merge_size * self.merge_size;
        let tokens = self.max_tile_tokens(max_tokens);
        let mut plans = Vec::new();
        let mut add = |stage: EncoderStage, rows| {
            plans.push(StagePlan {
                plan: EncoderStage { clamps: &self.clamps, ..stage }.plan(weights.clone()),
                rows,
            });
        };
        let deepstack = self.deepstack.iter().map(|(layer, projector)| (layer + 1, projector, None));
        let mut first = 0;
        for (end, Projector { norm, layers }, output_norm) in
            deepstack.chain([(self.layers.len(), &self.projector, self.output_norm)])
        {
            let vit = EncoderStage {
                width: self.hidden_size,
                projections: if first == 0 { &self.patch_projections } else { &[] },
                layers: &self.layers[first..end],
                norm: output_norm,
                ..EncoderStage::default()
            };
            add(vit, tokens.saturating_mul(square));
            let width = self.hidden_size * if self.pools() { 1 } else { square };
            add(EncoderStage { width, norm: *norm, head: layers, ..EncoderStage::default() }, tokens);
            first = end;
        }
        plans
    }
}

pub struct Encoder {
    spec: VisionSpec,
    stages: Stages,
    /// The weights that the host reads, as they are in the file.
    host_weights: BTreeMap<WeightId, Vec<u8>>,
    /// Where each patch of the tile is.
    grid: Vec<[usize; 2]>,
    /// The ViT's latest output, while a projector reads it: `[patches, hidden_size]`.
    hidden: Vec<f32>,
    /// `[tokens, parts, output_size]`.
    embeddings: Vec<f32>,
}

impl Encoder {
    /// It has no weights yet. `max_tokens` is the most for any picture.
    pub fn new(spec: VisionSpec, max_tokens: usize, make: BackendFactory) -> Result<Self> {
        let stages = Stages::new(spec.stage_plans(max_tokens), make)?;
        let mut host_weights = BTreeMap::new();
        let (bias, scale) = spec.standardisation.unzip();
        for id in [Some(spec.positions), spec.transposed(), bias, scale].into_iter().flatten() {
            let weight = spec.weights[id];
            host_weights.insert(id, try_filled(0, weight.row_bytes().saturating_mul(weight.rows))?);
        }
        Ok(Self { spec, stages, host_weights, grid: Vec::new(), hidden: Vec::new(), embeddings: Vec::new() })
    }

    pub fn spec(&self) -> &VisionSpec {
        &self.spec
    }

    /// As [`Backend::load`](crate::backend::Backend::load), for each of the spec's weights.
    pub fn load(&mut self, id: WeightId, first_row: usize, bytes: &[u8]) -> Result<()> {
        let weight = self.spec.weights[id];
        let mut load = |first_row, bytes: &[u8]| self.stages.load(id, first_row, bytes);
        let Some(stored) = self.host_weights.get_mut(&id) else {
            // A clamp that was never trained has infinite bounds, which a back end would take for damage.
            let is_bound =
                weight.kind == TensorType::F32 && self.spec.clamps.iter().any(|clamp| clamp.1.contains(&id));
            return match bytes.try_into() {
                Ok(bound) if is_bound => {
                    load(0, &f32::from_le_bytes(bound).clamp(f32::MIN, f32::MAX).to_le_bytes())
                }
                _ => load(first_row, bytes),
            };
        };
        let start = first_row * weight.row_bytes();
        stored[start..][..bytes.len()].copy_from_slice(bytes);
        if self.spec.transposed() == Some(id) && start + bytes.len() == stored.len() {
            let stored = mem::take(stored);
            let size = weight.kind.bytes(1);
            let mut transposed = Vec::with_capacity(stored.len());
            for at in 0..weight.rows * weight.columns {
                let source = at % weight.rows * weight.columns + at / weight.rows;
                transposed.extend_from_slice(&stored[source * size..][..size]);
            }
            load(0, &transposed)?;
        }
        Ok(())
    }

    /// Starts on a tile, and abandons any other.
    pub fn start(&mut self, tile: &Tile) -> Result<()> {
        let spec = &self.spec;
        let pixels = spec.patch_size * spec.merge_size;
        let longest = match spec.kind {
            ProjectorType::Gemma4 => spec.weights[spec.positions].rows / 2 * spec.patch_size,
            _ => usize::MAX,
        };
        ensure!(
            [tile.width, tile.height]
                .iter()
                .all(|side| (1..=longest).contains(side) && side.is_multiple_of(pixels))
                && tile.rgb.len() == 3 * tile.width * tile.height,
            InvalidArgument,
            "the encoder cannot take a tile of {} by {} pixels",
            tile.width,
            tile.height
        );
        let grid = spec.patch_grid(tile);
        let positions = spec.position_embeddings(tile, &grid, &self.host_weights[&spec.positions]);
        let inputs = vec![positions, spec.patch_pixels(tile, &grid)];
        self.embeddings = try_filled(0.0, spec.span(0, tile).len() * self.embedding_floats())?;
        self.grid = grid;
        self.submit_patches(0, inputs)
    }

    fn embedding_floats(&self) -> usize {
        (1 + self.spec.deepstack.len()) * self.spec.output_size()
    }

    /// Starts a part of the ViT.
    fn submit_patches(&mut self, stage: usize, inputs: Vec<Vec<f32>>) -> Result<()> {
        let mut batch = Stages::batch(self.grid.len(), inputs);
        for (row, &[y, x]) in batch.rows.iter_mut().zip(&self.grid) {
            let axes = if self.spec.kind == ProjectorType::Gemma4 { [0, x, y] } else { [0, y, x] };
            row.axes = axes.map(|position| position as u32);
        }
        self.stages.submit(stage, batch)
    }

    /// A projector's input: `[tokens, width]`.
    fn merge(&self, hidden: &[f32]) -> Vec<f32> {
        if !self.spec.pools() {
            return hidden.to_vec();
        }
        let mut pooled = self.spec.pool(hidden);
        if let Some(ids) = self.spec.standardisation {
            let [bias, scale] = [ids.0, ids.1].map(|id| {
                let mut values = vec![0.0; self.spec.hidden_size];
                self.spec.weights[id].kind.decode(&self.host_weights[&id], &mut values);
                values
            });
            for (at, x) in pooled.iter_mut().enumerate() {
                *x = (*x - bias[at % bias.len()]) * scale[at % bias.len()];
            }
        }
        pooled
    }

    /// Does a short piece of work, and is ready once the tile is encoded. With no tile, it is ready when the back
    /// ends can take more weights.
    pub fn poll(&mut self, waker: &Waker) -> Poll<Result<()>> {
        let Some(StageOutput { stage, values }) = ready!(self.stages.poll(waker))? else {
            return Poll::Ready(Ok(()));
        };
        if stage.is_multiple_of(2) {
            let tokens = self.grid.len() / self.spec.merge_size.pow(2);
            self.stages.submit(stage + 1, Stages::batch(tokens, vec![self.merge(&values)]))?;
            self.hidden = values;
        } else {
            ensure_finite(values.iter().all(|x| x.is_finite()))
                .map_err(|error| error.within("the projector"))?;
            // The last projector makes the first part of each embedding.
            let part = (stage / 2 + 1) % (1 + self.spec.deepstack.len());
            let (floats, size) = (self.embedding_floats(), self.spec.output_size());
            for (embedding, row) in self.embeddings.chunks_mut(floats).zip(values.chunks(size)) {
                embedding[part * size..][..size].copy_from_slice(row);
            }
            let hidden = mem::take(&mut self.hidden);
            if part == 0 {
                return Poll::Ready(Ok(()));
            }
            self.submit_patches(stage + 1, vec![hidden])?;
        }
        waker.wake_by_ref();
        Poll::Pending
    }

    /// The tile's embeddings: `[tokens, 1 + deepstack layers, output_size]`.
    pub fn take_embeddings(&mut self) -> Rc<[f32]> {
        mem::take(&mut self.embeddings).into()
    }
}
