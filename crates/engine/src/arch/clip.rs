//! Image encoders, whose files have the architecture `clip`: a vision transformer (ViT) over square patches, and a
//! projector that merges neighbouring patches into embeddings for the language model.

use alloc::{format, vec, vec::Vec};
use core::cell::RefCell;

use super::{keys::ArchKeys, tensor_lookup::TensorLookup};
use crate::{
    Result,
    activation::Activation,
    bail, ensure,
    gguf::{Header, Value},
    rope::{Rope, RopeAxes},
    spec::{
        Attention, AttentionMask, Heads, KvCacheShape, KvSource, Layer, Linear, Norm, ResidualBlock,
        ScoreParams, Sublayer,
    },
    vision::{Projector, ProjectorType, VisionSpec},
    weights::WeightId,
};

const MAX_MERGE_SIZE: usize = 16;

struct Reader<'a> {
    kind: ProjectorType,
    keys: ArchKeys<'a>,
    tensors: TensorLookup<'a>,
    hidden_size: usize,
    epsilon: f32,
    clamps: Vec<(WeightId, [WeightId; 4])>,
}

impl Reader<'_> {
    fn linear(&mut self, stem: &str, columns: usize, rows: usize) -> Result<Linear> {
        let [linear] = self.tensors.fused_linear(&format!("{stem}.weight"), columns, [rows])?;
        if self.tensors.has(&format!("{stem}.input_min")) {
            let mut bounds = [0; 4];
            for (bound, name) in bounds.iter_mut().zip(["input_min", "input_max", "output_min", "output_max"])
            {
                *bound = self.tensors.vector(&format!("{stem}.{name}"), 1)?;
            }
            self.clamps.push((linear.weight, bounds));
        }
        Ok(linear)
    }

    /// A linear layer whose output size only its tensor gives.
    fn dense(&mut self, stem: &str, columns: usize) -> Result<(Linear, usize)> {
        let rows = self.tensors.rows(&format!("{stem}.weight"))?;
        Ok((self.linear(stem, columns, rows)?, rows))
    }

    /// A LayerNorm if it has a bias, and otherwise an RMSNorm.
    fn norm(&mut self, stem: &str, size: usize) -> Result<Option<Norm>> {
        let weight = Some(self.tensors.vector(&format!("{stem}.weight"), size)?);
        let bias = self.tensors.optional_vector(&format!("{stem}.bias"), size)?;
        Ok(Some(Norm { size, epsilon: self.epsilon, is_layer_norm: bias.is_some(), weight, bias }))
    }

    fn optional_norm(&mut self, stem: &str, size: usize) -> Result<Option<Norm>> {
        if self.tensors.has(&format!("{stem}.weight")) { self.norm(stem, size) } else { Ok(None) }
    }

    fn attention(&mut self, layer: usize) -> Result<Attention> {
        let name = |name: &str| format!("v.blk.{layer}.{name}");
        let hidden_size = self.hidden_size;
        let query = self.keys.size("attention.head_count", None)?;
        let key_value = self.keys.size("attention.head_count_kv", Some(query))?;
        let size = self.keys.size("attention.head_dim", Some(hidden_size / query))?;
        let heads = Heads { query, key_value, size };
        let grid = |base, is_split| {
            Some(Rope { axes: RopeAxes::Grid { is_split }, ..Rope::unscaled(size, true, base) })
        };
        let rope = match self.kind {
            ProjectorType::Gemma4 => grid(100.0, true),
            ProjectorType::Qwen3Vl => grid(10_000.0, false),
            _ => None,
        };
        ensure!(
            query.is_multiple_of(key_value) && (rope.is_none() || size.is_multiple_of(4)),
            CorruptModel,
            "the encoder cannot have {query} query heads and {key_value} key heads of {size}"
        );
        let widths = [heads.query_width(), heads.kv_width(), heads.kv_width()];
        let fused = name("attn_qkv.weight");
        let [query, key, value] = match self.tensors.has(&fused) {
            true => self.tensors.fused_linear(&fused, hidden_size, widths)?,
            false => [
                self.linear(&name("attn_q"), hidden_size, widths[0])?,
                self.linear(&name("attn_k"), hidden_size, widths[1])?,
                self.linear(&name("attn_v"), hidden_size, widths[2])?,
            ],
        };
        let is_gemma4 = self.kind == ProjectorType::Gemma4;
        let key_norm = self.optional_norm(&name("attn_k_norm"), size)?;
        Ok(Attention {
            query,
            query_norm: self.optional_norm(&name("attn_q_norm"), size)?,
            kv: KvSource::Own {
                key,
                value,
                key_norm,
                value_norm: is_gemma4.then(|| Norm::rms(size, self.epsilon)),
            },
            kv_cache: KvCacheShape { heads, mask: AttentionMask::Bidirectional },
            rope,
            scores: ScoreParams::for_head_size(if is_gemma4 { 1 } else { size }),
            gate: None,
            output: self.linear(&name("attn_out"), widths[0], hidden_size)?,
        })
    }

    fn layer(&mut self, layer: usize) -> Result<Layer> {
        let name = |name: &str| format!("v.blk.{layer}.{name}");
        let hidden_size = self.hidden_size;
        let attention = Sublayer::Attention(self.attention(layer)?);
        let size = self.keys.size("feed_forward_length", None)?;
        // Files from before mid-2025 have these two names the wrong way round.
        let is_swapped = self.tensors.rows(&name("ffn_down.weight"))? != hidden_size;
        let [up, down] = if is_swapped { ["ffn_down", "ffn_up"] } else { ["ffn_up", "ffn_down"] };
        let has_gate = self.tensors.has(&name("ffn_gate.weight"));
        let feed_forward = Sublayer::FeedForward {
            gate: has_gate.then(|| self.linear(&name("ffn_gate"), hidden_size, size)).transpose()?,
            up: self.linear(&name(up), hidden_size, size)?,
            down: self.linear(&name(down), size, hidden_size)?,
            activation: match self.keys.metadata.bool("clip.use_silu")? {
                Some(true) => Activation::Silu,
                _ => Activation::Gelu,
            },
        };
        let mut block = |sublayer, pre_norm, post_norm| -> Result<ResidualBlock> {
            Ok(ResidualBlock {
                pre_norm: self.norm(&name(pre_norm), hidden_size)?,
                post_norm: self.optional_norm(&name(post_norm), hidden_size)?,
                ..ResidualBlock::without_norms(sublayer)
            })
        };
        let blocks =
            vec![block(attention, "ln1", "attn_post_norm")?, block(feed_forward, "ln2", "ffn_post_norm")?];
        Ok(Layer { blocks, scale: self.tensors.optional_vector(&name("out_scale.weight"), 1)? })
    }

    /// Two linear layers with a GELU between them.
    fn mlp(&mut self, norm: Option<Norm>, [first, second]: [&str; 2], width: usize) -> Result<Projector> {
        let (up, size) = self.dense(first, width)?;
        Ok(Projector {
            norm,
            layers: vec![(up, Activation::Gelu), (self.dense(second, size)?.0, Activation::IDENTITY)],
        })
    }

    /// `merged` is the width of a square of patches side by side.
    fn projector(&mut self, merged: usize) -> Result<Projector> {
        let hidden_size = self.hidden_size;
        let (norm, stem, columns) = match self.kind {
            ProjectorType::Qwen3Vl => return self.mlp(None, ["mm.0", "mm.2"], merged),
            ProjectorType::Lfm2 => {
                let norm =
                    self.optional_norm("mm.input_norm", merged)?.map(|norm| Norm { epsilon: 1e-5, ..norm });
                return self.mlp(norm, ["mm.1", "mm.2"], merged);
            }
            ProjectorType::Idefics3 => (None, "mm.model.fc", merged),
            ProjectorType::Gemma4 => {
                (Some(Norm::rms(hidden_size, self.epsilon)), "mm.input_projection", hidden_size)
            }
            // Its matrix is stored transposed.
            ProjectorType::Gemma3 => {
                let output_size = self.keys.size("projection_dim", None)?;
                (self.norm("mm.soft_emb_norm", hidden_size)?, "mm.input_projection", output_size)
            }
        };
        let rows = if self.kind == ProjectorType::Gemma3 {
            hidden_size
        } else {
            self.tensors.rows(&format!("{stem}.weight"))?
        };
        Ok(Projector { norm, layers: vec![(self.linear(stem, columns, rows)?, Activation::IDENTITY)] })
    }

    fn per_channel(&self, key: &str) -> Result<[f32; 3]> {
        if let Some(Value::Array(list)) = self.keys.value(key) {
            let floats = list
                .values()
                .take(3)
                .map(|value| if let Value::Float(x, _) = value { x as f32 } else { f32::NAN });
            if let Ok(floats) = floats.filter(|x| x.is_finite()).collect::<Vec<_>>().try_into() {
                return Ok(floats);
            }
        }
        bail!(CorruptModel, "metadata clip.vision.{key} must be three numbers")
    }
}

/// Builds the spec of the image encoder in an `mmproj` file, or says why it cannot run.
pub fn describe(header: &Header) -> Result<VisionSpec> {
    let metadata = &header.metadata;
    let name = metadata.string("clip.vision.projector_type")?.or(metadata.string("clip.projector_type")?);
    let (kind, default_merge_size) = match name {
        Some("idefics3") => (ProjectorType::Idefics3, None),
        Some("lfm2") => (ProjectorType::Lfm2, Some(2)),
        Some("gemma3") => (ProjectorType::Gemma3, Some(4)),
        Some("gemma4v") => (ProjectorType::Gemma4, Some(3)),
        Some("qwen3vl_merger") => (ProjectorType::Qwen3Vl, Some(2)),
        Some(other) => bail!(
            UnsupportedModel,
            "the projector type \"{other}\" is not supported; Minnow runs: idefics3, lfm2, gemma3, gemma4v, qwen3vl_merger"
        ),
        None => bail!(InvalidArgument, "the file is not an image projector (mmproj)"),
    };
    let keys = ArchKeys { metadata, prefix: "clip.vision", read: &RefCell::default() };
    let hidden_size = keys.size("embedding_length", None)?;
    let patch_size = keys.size("patch_size", None)?;
    let image_size = keys.size("image_size", None)?;
    let merge_key =
        if kind == ProjectorType::Qwen3Vl { "spatial_merge_size" } else { "projector.scale_factor" };
    let merge_size = keys.size(merge_key, default_merge_size)?;
    ensure!(merge_size <= MAX_MERGE_SIZE, UnsupportedModel, "cannot merge {merge_size} patches a side");
    let merged = hidden_size.saturating_mul(merge_size * merge_size);
    let epsilon = keys.positive("attention.layer_norm_epsilon", None)?;
    let tensors = TensorLookup::new(&header.tensors, false)?;
    let mut reader = Reader { kind, keys, tensors, hidden_size, epsilon, clamps: Vec::new() };
    // An audio encoder may share the file.
    ["a.", "mm.a."].iter().for_each(|prefix| reader.tensors.ignore(prefix));

    // Qwen has a matrix for each of two video frames, and a picture is both of them.
    let mut patch_projections = Vec::new();
    let mut bias = reader.tensors.optional_vector("v.patch_embd.bias", hidden_size)?;
    for name in ["v.patch_embd.weight", "v.patch_embd.weight.1"] {
        if patch_projections.is_empty() || reader.tensors.has(name) {
            let weight = reader.tensors.reshaped(name, [patch_size, patch_size, 3, hidden_size], 3)?;
            patch_projections.push(Linear { weight, bias: bias.take() });
        }
    }
    let position_count = reader.tensors.rows("v.position_embd.weight")?;
    let tables = if kind == ProjectorType::Gemma4 { 2 } else { 1 };
    let positions =
        reader.tensors.reshaped("v.position_embd.weight", [hidden_size, position_count, tables, 1], 1)?;
    let side = position_count.isqrt();
    ensure!(
        match kind {
            ProjectorType::Gemma4 => true,
            ProjectorType::Lfm2 | ProjectorType::Qwen3Vl => side > 0 && side * side == position_count,
            _ =>
                side * side == position_count
                    && side * patch_size == image_size
                    && side.is_multiple_of(merge_size),
        },
        CorruptModel,
        "the encoder's {position_count} positions do not fit its image size"
    );

    let mut layers = Vec::new();
    let mut deepstack = Vec::new();
    for layer in 0..keys.size("block_count", None)? {
        layers.push(reader.layer(layer)?);
        let name = |name: &str| format!("v.deepstack.{layer}.{name}");
        if let norm @ Some(_) = reader.optional_norm(&name("norm"), merged)? {
            deepstack.push((layer, reader.mlp(norm, [&name("fc1"), &name("fc2")], merged)?));
        }
    }
    let output_norm = reader.optional_norm("v.post_ln", hidden_size)?;
    let projector = reader.projector(merged)?;
    let standardisation = (reader.tensors.optional_vector("v.std_bias", hidden_size)?)
        .zip(reader.tensors.optional_vector("v.std_scale", hidden_size)?);
    let [mean, deviation] = match kind {
        ProjectorType::Gemma4 => [[0.5; 3]; 2],
        _ => [reader.per_channel("image_mean")?, reader.per_channel("image_std")?],
    };
    ensure!(reader.tensors.matrix_scales.is_empty(), UnsupportedModel, "an encoder cannot have NVFP4 scales");
    let (weights, sources) = reader.tensors.finish()?;
    let spec = VisionSpec {
        kind,
        image_size,
        patch_size,
        merge_size,
        longest_edge: keys.int("preproc_image_size")?.unwrap_or(0),
        hidden_size,
        mean,
        deviation,
        patch_projections,
        positions,
        layers,
        output_norm,
        standardisation,
        projector,
        deepstack,
        clamps: reader.clamps,
        weights,
        sources,
    };
    spec.ensure_consistent()?;
    Ok(spec)
}
