//! Converts SmolVLM's image encoder and projector to an `mmproj` file, as llama.cpp's converter does with `--mmproj`.

use std::path::Path;

use minnow_engine::{
    Result, ensure, error,
    format::TensorType,
    gguf::{Array, Header, Metadata, TensorInfo},
    vision,
};
use minnow_native::{Progress, files::AtomicFile};
use serde_json::Value;

use super::{
    checkpoint::{self, Checkpoint},
    config::{number, size},
    describe_file,
    families::SMOLVLM,
    tensors::write_in_order,
};

/// Each size in `vision_config`, with its key in GGUF and transformers' default.
const SIZES: [(&str, &str, u32); 6] = [
    ("image_size", "image_size", 224),
    ("patch_size", "patch_size", 32),
    ("hidden_size", "embedding_length", 1152),
    ("intermediate_size", "feed_forward_length", 3072),
    ("num_hidden_layers", "block_count", 12),
    ("num_attention_heads", "attention.head_count", 16),
];

/// The parts of a tensor's name in the checkpoint, and in GGUF.
const RENAMES: [(&str, &str); 13] = [
    ("model.connector.modality_projection.proj", "mm.model.fc"),
    ("model.vision_model.embeddings.patch_embedding", "v.patch_embd"),
    ("model.vision_model.embeddings.position_embedding", "v.position_embd"),
    ("model.vision_model.post_layernorm", "v.post_ln"),
    ("model.vision_model.encoder.layers", "v.blk"),
    ("layer_norm1", "ln1"),
    ("layer_norm2", "ln2"),
    ("self_attn.q_proj", "attn_q"),
    ("self_attn.k_proj", "attn_k"),
    ("self_attn.v_proj", "attn_v"),
    ("self_attn.out_proj", "attn_out"),
    ("mlp.fc1", "ffn_up"),
    ("mlp.fc2", "ffn_down"),
];

/// A conversion whose settings have been checked, and whose weights have not been fetched.
pub struct ProjectorConversion {
    checkpoint: Checkpoint,
    metadata: Metadata,
    kind: TensorType,
    output: AtomicFile,
}

impl ProjectorConversion {
    /// `source` is a folder or an `hf:` name.
    pub fn new(source: &str, target: &Path, kind: TensorType, progress: Progress) -> Result<Self> {
        let output = AtomicFile::create(target)?;
        let checkpoint = Checkpoint::open(source)?;
        let config = checkpoint.required_json("config.json", progress)?;
        let model_type = &config["model_type"];
        ensure!(
            SMOLVLM.model_types.iter().any(|known| model_type == known),
            UnsupportedModel,
            "only SmolVLM's projector can be converted, and this is {model_type}; use llama.cpp's converter"
        );
        // Newer checkpoints keep these settings with the whole processor's.
        let processor = match checkpoint.json("processor_config.json", progress)?.get("image_processor") {
            Some(settings) => settings.clone(),
            None => checkpoint.required_json("preprocessor_config.json", progress)?,
        };
        let mut metadata = describe(&config, &processor)?;
        describe_file(&checkpoint, kind, &mut metadata)?;
        Ok(Self { checkpoint, metadata, kind, output })
    }

    pub fn write(self, progress: Progress) -> Result<Header> {
        let Self { checkpoint, metadata, kind, output } = self;
        let files = checkpoint.weight_files(progress)?;
        let mut sources = checkpoint::tensors(&files, None)?;
        sources.retain(|(name, _)| {
            name.starts_with("model.vision_model.") || name.starts_with("model.connector.")
        });
        let mut header = Header { metadata, tensors: Vec::new() };
        for (name, tensor) in &sources {
            let name = RENAMES.iter().fold(name.clone(), |name, (from, to)| name.replace(from, to));
            let kind = match kind {
                _ if tensor.shape.len() < 2 || name.contains("_embd") => TensorType::F32,
                _ if !tensor.shape[0].is_multiple_of(kind.block().0 as u64) => TensorType::F16,
                _ => kind,
            };
            header.tensors.push(TensorInfo::new(name, tensor.shape.clone(), kind)?);
        }
        vision::describe(&header)?;
        write_in_order(header, &sources, output, "Converting the projector", progress)
    }
}

fn describe(config: &Value, processor: &Value) -> Result<Metadata> {
    let settings = &config["vision_config"];
    let activation = settings["hidden_act"].as_str().unwrap_or("gelu");
    ensure!(
        activation.starts_with("gelu"),
        UnsupportedModel,
        "the activation \"{activation}\" is not supported"
    );
    let mut metadata = Metadata::default();
    metadata.set("general.architecture", "clip");
    metadata.set("general.type", "mmproj");
    metadata.set("clip.projector_type", "idefics3");
    metadata.set("clip.has_vision_encoder", true);
    metadata.set("clip.use_gelu", true);
    let key = |key: &str| format!("clip.vision.{key}");
    for (from, to, default) in SIZES {
        metadata.set(&key(to), size(settings, from, Some(default))?);
    }
    metadata.set(&key("projection_dim"), size(&config["text_config"], "hidden_size", None)?);
    metadata.set(&key("projector.scale_factor"), size(config, "scale_factor", Some(2))?);
    metadata
        .set(&key("attention.layer_norm_epsilon"), number(settings, "layer_norm_eps", Some(1e-6))? as f32);
    if let Ok(longest_edge) = size(&processor["size"], "longest_edge", None) {
        metadata.set(&key("preproc_image_size"), longest_edge);
    }
    for name in ["image_mean", "image_std"] {
        let colours: [f32; 3] = serde_json::from_value(processor[name].clone())
            .map_err(|_| error!(CorruptModel, "the image processor's {name} must be three numbers"))?;
        metadata.set(&key(name), Array::of_f32(colours));
    }
    Ok(metadata)
}
