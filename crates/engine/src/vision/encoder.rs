//! Runs an image encoder: its stages in turn, each a plan on a back end of its own.
//!
//! A plan has one number of rows, so the ViT, with a row for each patch, and the projector, with a row for each
//! token, are separate stages. DeepStack cuts the ViT wherever another projector reads it.

use alloc::{boxed::Box, collections::BTreeMap, rc::Rc, vec, vec::Vec};
use core::{
    mem,
    task::{Poll, Waker, ready},
};

use super::{Projector, ProjectorType, Tile, VisionSpec};
use crate::{
    Result,
    backend::{Backend, Capacity},
    batch::Batch,
    ensure,
    format::TensorType,
    kv_cache::{KvCacheSize, PAGE_TOKENS},
    plan::{EncoderStage, Plan},
    try_filled,
    weights::{WeightId, ensure_finite},
};

struct Stage {
    backend: Box<dyn Backend>,
    uses_weight: Vec<bool>,
    /// For a projector, which part of each embedding it makes.
    part: Option<usize>,
}

/// The tile that is being encoded.
struct Job {
    stage: usize,
    grid: Vec<[usize; 2]>,
    /// The ViT's latest output: `[patches, hidden_size]`.
    hidden: Vec<f32>,
}

pub struct Encoder {
    spec: VisionSpec,
    stages: Vec<Stage>,
    /// The weights that the host reads, as they are in the file.
    host_weights: BTreeMap<WeightId, Vec<u8>>,
    job: Option<Job>,
    /// `[tokens, parts, output_size]`.
    embeddings: Vec<f32>,
}

impl Encoder {
    /// It has no weights yet. `max_tokens` is the most for any picture.
    pub fn new(
        spec: VisionSpec,
        max_tokens: usize,
        make: &dyn Fn(Plan, Capacity) -> Result<Box<dyn Backend>>,
    ) -> Result<Self> {
        let mut weights = spec.weights.clone();
        if let Some(weight) = spec.transposed().map(|id| &mut weights[id]) {
            mem::swap(&mut weight.rows, &mut weight.columns);
        }
        let square = spec.merge_size * spec.merge_size;
        let mut stages = Vec::new();
        let mut add = |stage: EncoderStage, part: Option<usize>| -> Result<()> {
            let plan = EncoderStage { clamps: &spec.clamps, ..stage }.plan(weights.clone());
            let rows =
                spec.max_tile_tokens(max_tokens).saturating_mul(if part.is_some() { 1 } else { square });
            let cache = KvCacheSize { pages: rows.div_ceil(PAGE_TOKENS), ..KvCacheSize::default() };
            let uses_weight = plan.weights.iter().map(|weight| weight.rows > 0).collect();
            let backend = make(plan, Capacity { rows, outputs: rows, cache, samples: false })?;
            stages.push(Stage { backend, uses_weight, part });
            Ok(())
        };
        let deepstack =
            (1..).zip(&spec.deepstack).map(|(part, (layer, projector))| (layer + 1, projector, part));
        let mut first = 0;
        for (end, Projector { norm, layers }, part) in
            deepstack.chain([(spec.layers.len(), &spec.projector, 0)])
        {
            let vit = EncoderStage {
                width: spec.hidden_size,
                projections: if first == 0 { &spec.patch_projections } else { &[] },
                layers: &spec.layers[first..end],
                norm: spec.output_norm.filter(|_| part == 0),
                ..EncoderStage::default()
            };
            add(vit, None)?;
            let width = spec.hidden_size * if spec.pools() { 1 } else { square };
            add(EncoderStage { width, norm: *norm, head: layers, ..EncoderStage::default() }, Some(part))?;
            first = end;
        }
        let mut host_weights = BTreeMap::new();
        let (bias, scale) = spec.standardisation.unzip();
        for id in [Some(spec.positions), spec.transposed(), bias, scale].into_iter().flatten() {
            let weight = spec.weights[id];
            host_weights.insert(id, try_filled(0, weight.row_bytes().saturating_mul(weight.rows))?);
        }
        Ok(Self { spec, stages, host_weights, job: None, embeddings: Vec::new() })
    }

    pub fn spec(&self) -> &VisionSpec {
        &self.spec
    }

    /// As [`Backend::load`], for each of the spec's weights.
    pub fn load(&mut self, id: WeightId, first_row: usize, bytes: &[u8]) -> Result<()> {
        let weight = self.spec.weights[id];
        let mut load = |first_row, bytes: &[u8]| {
            let mut users = self.stages.iter_mut().filter(|stage| stage.uses_weight[id]);
            users.try_for_each(|stage| stage.backend.load(id, first_row, bytes))
        };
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
        self.job = None;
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
        self.submit(Job { stage: 0, grid, hidden: Vec::new() }, inputs)
    }

    fn embedding_floats(&self) -> usize {
        (1 + self.spec.deepstack.len()) * self.spec.output_size()
    }

    fn submit(&mut self, job: Job, inputs: Vec<Vec<f32>>) -> Result<()> {
        let stage = &mut self.stages[job.stage];
        let rows = job.grid.len() / if stage.part.is_some() { self.spec.merge_size.pow(2) } else { 1 };
        let mut batch = Batch::single_sequence(&vec![0; rows], 0, rows, KvCacheSize::default());
        for (row, &[y, x]) in batch.rows.iter_mut().zip(&job.grid) {
            let axes = if self.spec.kind == ProjectorType::Gemma4 { [0, x, y] } else { [0, y, x] };
            row.axes = axes.map(|position| position as u32);
        }
        batch.inputs = inputs;
        stage.backend.submit(batch)?;
        self.job = Some(job);
        Ok(())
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
        let Some(mut job) = self.job.take() else {
            for stage in &mut self.stages {
                ready!(stage.backend.poll(waker))?;
            }
            return Poll::Ready(Ok(()));
        };
        let floats = self.embedding_floats();
        let Stage { backend, part, .. } = &mut self.stages[job.stage];
        if backend.poll(waker)?.is_pending() {
            self.job = Some(job);
            return Poll::Pending;
        }
        match *part {
            Some(part) => {
                for (token, embedding) in self.embeddings.chunks_mut(floats).enumerate() {
                    let row = backend.logits(token);
                    ensure_finite(row.iter().all(|x| x.is_finite()))
                        .map_err(|error| error.within("the projector"))?;
                    embedding[part * row.len()..][..row.len()].copy_from_slice(row);
                }
            }
            None => {
                job.hidden.clear();
                (0..job.grid.len()).for_each(|patch| job.hidden.extend_from_slice(backend.logits(patch)));
            }
        }
        job.stage += 1;
        let Some(next) = self.stages.get(job.stage) else { return Poll::Ready(Ok(())) };
        let input = if next.part.is_some() { self.merge(&job.hidden) } else { job.hidden.clone() };
        self.submit(job, vec![input])?;
        waker.wake_by_ref();
        Poll::Pending
    }

    /// The tile's embeddings: `[tokens, 1 + deepstack layers, output_size]`.
    pub fn take_embeddings(&mut self) -> Rc<[f32]> {
        mem::take(&mut self.embeddings).into()
    }
}
