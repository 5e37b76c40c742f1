//! An image encoder's structure, as plain data.

use alloc::vec::Vec;

use super::{Preprocessing, ProjectorType, Tile};
use crate::{
    Result,
    activation::Activation,
    ensure,
    limits::MAX_PREFILL_ROWS,
    rope::RopeAxes,
    scheduler::MediaSpan,
    spec::{Layer, Linear, ModelSpec, Norm},
    weights::{Weight, WeightId, WeightSource},
};

/// The widths of Gemma 4 E2B and E4B, which read an image causally.
const CAUSAL_GEMMA4_WIDTHS: [usize; 2] = [1536, 2560];

/// `projector(merge(output_norm(layers(patch_projections(patches) + positions))))`.
#[derive(Clone, Debug)]
pub struct VisionSpec {
    pub kind: ProjectorType,
    /// These four are as in [`Preprocessing`].
    pub image_size: usize,
    pub patch_size: usize,
    pub merge_size: usize,
    pub longest_edge: usize,
    pub hidden_size: usize,
    /// Each colour, from 0 to 1, becomes `(colour − mean) / deviation`.
    pub mean: [f32; 3],
    pub deviation: [f32; 3],
    /// Each is `[hidden_size, 3 × patch_size²]`, and their results are summed.
    pub patch_projections: Vec<Linear>,
    /// `[side × side, hidden_size]`, which is resized to a tile's patches. Gemma 4 has a table for x and then one
    /// for y.
    pub positions: WeightId,
    pub layers: Vec<Layer>,
    pub output_norm: Option<Norm>,
    /// A bias to subtract after pooling, and then a scale: `[hidden_size]`.
    pub standardisation: Option<(WeightId, WeightId)>,
    pub projector: Projector,
    /// The layers whose output also becomes an embedding, each with its own projector.
    pub deepstack: Vec<(usize, Projector)>,
    /// See [`EncoderStage::clamps`](crate::plan::EncoderStage::clamps).
    pub clamps: Vec<(WeightId, [WeightId; 4])>,
    pub weights: Vec<Weight>,
    pub sources: Vec<WeightSource>,
}

/// Turns a merged square of patches into an embedding.
#[derive(Clone, Debug)]
pub struct Projector {
    pub norm: Option<Norm>,
    /// One or two.
    pub layers: Vec<(Linear, Activation)>,
}

impl VisionSpec {
    /// Whether a square of patches is averaged. Otherwise they are put side by side (a pixel shuffle).
    pub fn pools(&self) -> bool {
        matches!(self.kind, ProjectorType::Gemma3 | ProjectorType::Gemma4)
    }

    /// The matrix that the file stores transposed.
    pub fn transposed(&self) -> Option<WeightId> {
        (self.kind == ProjectorType::Gemma3).then(|| self.projector.layers[0].0.weight)
    }

    fn output_size_of(&self, projector: &Projector) -> usize {
        let last = self.weights[projector.layers[projector.layers.len() - 1].0.weight];
        if self.transposed().is_some() { last.columns } else { last.rows }
    }

    /// The language model's hidden size.
    pub fn output_size(&self) -> usize {
        self.output_size_of(&self.projector)
    }

    pub(crate) fn ensure_consistent(&self) -> Result<()> {
        ensure!(
            self.deepstack.iter().all(|(_, projector)| self.output_size_of(projector) == self.output_size())
                && self.transposed().is_none_or(|id| self.weights[id].kind.block().0 == 1),
            UnsupportedModel,
            "the projector's matrices have shapes or types that are not supported"
        );
        Ok(())
    }

    pub fn ensure_fits(&self, text: &ModelSpec) -> Result<()> {
        let mut ropes = text.layers.iter().filter_map(|layer| layer.attention()?.rope);
        let has_mrope = ropes.any(|rope| matches!(rope.axes, RopeAxes::Interleaved(_)));
        ensure!(
            self.output_size() == text.hidden_size
                && self.deepstack.len() == text.deepstack_layers
                && has_mrope == (self.kind == ProjectorType::Qwen3Vl)
                && text.pooling().is_none(),
            InvalidArgument,
            "the projector is for another model: it makes embeddings of {}, and this is a {} model of width {}",
            self.output_size(),
            text.architecture,
            text.hidden_size
        );
        Ok(())
    }

    pub fn preprocessing(&self, max_tokens: usize) -> Preprocessing {
        // An image whose rows attend both ways must fit in one batch.
        let is_one_batch =
            self.kind == ProjectorType::Gemma4 && !CAUSAL_GEMMA4_WIDTHS.contains(&self.output_size());
        Preprocessing {
            projector: self.kind,
            image_size: self.image_size,
            patch_size: self.patch_size,
            merge_size: self.merge_size,
            longest_edge: self.longest_edge,
            max_tokens: if is_one_batch { max_tokens.min(MAX_PREFILL_ROWS) } else { max_tokens },
        }
    }

    /// The most tokens in one tile of a picture that has up to `max_tokens`.
    pub fn max_tile_tokens(&self, max_tokens: usize) -> usize {
        match self.kind {
            ProjectorType::Idefics3 | ProjectorType::Gemma3 => {
                (self.image_size / self.patch_size / self.merge_size).pow(2)
            }
            ProjectorType::Lfm2 => 256,
            ProjectorType::Gemma4 | ProjectorType::Qwen3Vl => self.preprocessing(max_tokens).max_tokens,
        }
    }

    /// Where a tile's embeddings are in a prompt, if they start at `start`.
    pub fn span(&self, start: usize, tile: &Tile) -> MediaSpan {
        let pixels = self.patch_size * self.merge_size;
        MediaSpan { start, height: tile.height / pixels, width: tile.width / pixels }
    }

    /// What the weights take once they are loaded.
    pub fn loaded_bytes(&self) -> u64 {
        self.weights.iter().map(Weight::loaded_bytes).sum()
    }
}
