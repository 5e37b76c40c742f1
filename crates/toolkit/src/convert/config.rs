//! Reads a checkpoint's `config.json`, and turns its hyperparameters into GGUF metadata.

use minnow_engine::{
    Result,
    arch::{self, Architecture, Dimensions, TensorRole},
    ensure, error,
    gguf::{self, Metadata},
    spec::{ModelSpec, ScoreParams, Sublayer},
    weights::MAX_DIMENSION,
};
use serde_json::Value;

use super::families::Family;

pub struct Config {
    pub family: &'static Family,
    pub architecture: &'static Architecture,
    pub dimensions: Dimensions,
    pub ties_embeddings: bool,
    /// The text model's settings, with the family's defaults.
    pub json: Value,
    pub metadata: Metadata,
    /// Tensors that are computed from the configuration: RoPE's frequency factors.
    pub derived_tensors: Vec<(TensorRole, Vec<f32>)>,
}

pub fn number(json: &Value, key: &str, default: Option<f64>) -> Result<f64> {
    let found = if json[key].is_null() { default } else { json[key].as_f64() };
    found
        .filter(|&number| number > 0.0)
        .ok_or_else(|| error!(CorruptModel, "config.json needs a positive number for {key}"))
}

pub fn size(json: &Value, key: &str, default: Option<u32>) -> Result<u32> {
    let size = number(json, key, default.map(f64::from))?;
    ensure!(
        size.fract() == 0.0 && size <= MAX_DIMENSION as f64,
        CorruptModel,
        "config.json has {size} for {key}"
    );
    Ok(size as u32)
}

/// Far above any real model's, so that lists for each layer stay small.
const MAX_LAYERS: u32 = 4096;

/// The text model's settings, over those of a model that wraps it, over the defaults.
fn text_settings(json: &Value, mut settings: Value) -> Value {
    for source in [json, &json["text_config"]] {
        for (key, value) in source.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null()) {
            settings[key] = value.clone();
        }
    }
    settings
}

impl Config {
    pub fn read(json: &Value) -> Result<Self> {
        let model_type = json["model_type"]
            .as_str()
            .ok_or_else(|| error!(CorruptModel, "config.json has no model_type"))?;
        let family = Family::of(model_type)?;
        let json = text_settings(json, (family.defaults)());
        let activation = json["hidden_activation"].as_str().or(json["hidden_act"].as_str());
        if let Some(name) = activation.filter(|name| !name.starts_with(family.activation)) {
            return Err(error!(UnsupportedModel, "the activation \"{name}\" is not supported"));
        }
        let hidden_size = size(&json, "hidden_size", None)?;
        let heads = size(&json, "num_attention_heads", None)?;
        let epsilon = ["norm_eps", "layer_norm_eps"].into_iter().find(|key| !json[key].is_null());
        let dimensions = Dimensions {
            layers: size(&json, "num_hidden_layers", None)?,
            hidden_size,
            intermediate_size: size(&json, "intermediate_size", None)?,
            heads,
            key_value_heads: size(&json, "num_key_value_heads", Some(heads))?,
            head_size: size(&json, "head_dim", Some(hidden_size / heads))?,
            vocab_size: size(&json, "vocab_size", None)?,
            context: size(&json, "max_position_embeddings", Some(2048))?,
            rope_base: number(&json, "rope_theta", Some(10_000.0))? as f32,
            epsilon: number(&json, epsilon.unwrap_or("rms_norm_eps"), Some(1e-6))? as f32,
        };
        ensure!(
            dimensions.layers <= MAX_LAYERS,
            CorruptModel,
            "config.json has {} layers",
            dimensions.layers
        );
        let architecture = arch::named(family.architecture)?;
        let mut config = Self {
            family,
            architecture,
            dimensions,
            ties_embeddings: json.get("tie_embedding").unwrap_or(&json["tie_word_embeddings"]) == true,
            json,
            metadata: dimensions.metadata(architecture),
            derived_tensors: Vec::new(),
        };
        (family.configure)(&mut config)?;
        // Embedding models that were made from decoders turn off the causal mask by either key.
        if config.json["is_causal"] == false || config.json["use_bidirectional_attention"] == true {
            config.set("attention.causal", false);
        }
        Ok(config)
    }

    /// Sets a key under the architecture's prefix.
    pub fn set(&mut self, key: &str, value: impl Into<gguf::Value>) {
        self.metadata.set(&format!("{}.{key}", self.architecture.name), value);
    }

    /// Copies sizes, each from a key of `config.json` to one of GGUF.
    pub fn copy_sizes(&mut self, keys: &[(&str, &str)]) -> Result<()> {
        keys.iter().try_for_each(|(from, to)| size(&self.json, from, None).map(|size| self.set(to, size)))
    }

    /// The same for numbers, where they are set.
    pub fn copy_numbers(&mut self, keys: &[(&str, &str)]) -> Result<()> {
        for (from, to) in keys {
            if !self.json[from].is_null() {
                self.set(to, number(&self.json, from, None)? as f32);
            }
        }
        Ok(())
    }

    /// Whether each layer has full attention. If `layer_types` does not say, `otherwise` does.
    pub fn full_attention_layers(&self, otherwise: impl Fn(usize) -> bool) -> Vec<bool> {
        let is_full = |layer: usize| {
            self.json["layer_types"][layer].as_str().map_or(otherwise(layer), |kind| kind == "full_attention")
        };
        (0..self.dimensions.layers as usize).map(is_full).collect()
    }

    /// GGUF leaves some settings to the architecture. A checkpoint that differs in one would run, and be wrong.
    pub fn check_against(&self, spec: &ModelSpec) -> Result<()> {
        let has_window =
            size(&self.json, "sliding_window", None).is_ok_and(|size| size < self.dimensions.context);
        for (index, layer) in spec.layers.iter().enumerate() {
            let attention = layer.attention();
            let kind = self.json["layer_types"][index].as_str();
            let is_windowed = attention.is_some_and(|attention| attention.kv_cache.mask.window().is_some());
            let agreements = [
                (
                    "layer_types",
                    kind.is_none_or(|kind| match layer.blocks[0].sublayer {
                        Sublayer::ShortConv { .. } => kind == "conv",
                        Sublayer::GatedDeltaNet(_) => kind == "linear_attention",
                        _ => {
                            is_windowed == (has_window && kind == "sliding_attention")
                                && kind.ends_with("_attention")
                        }
                    }),
                ),
                (
                    "no_rope_layers",
                    self.json["no_rope_layers"][index].as_u64().is_none_or(|has_rope| {
                        attention.is_some_and(|attention| attention.rope.is_some() == (has_rope == 1))
                    }),
                ),
                (
                    "query_pre_attn_scalar",
                    self.json["query_pre_attn_scalar"].as_f64().is_none_or(|size| {
                        attention.is_some_and(|attention| {
                            attention.scores.scale == ScoreParams::for_head_size(size as usize).scale
                        })
                    }),
                ),
            ];
            if let Some((key, _)) = agreements.iter().find(|(_, agrees)| !agrees) {
                return Err(error!(
                    UnsupportedModel,
                    "GGUF cannot express what {key} in config.json says of layer {index}"
                ));
            }
        }
        Ok(())
    }
}
