//! Reads a checkpoint's `config.json`, and turns its hyperparameters into GGUF metadata.

use minnow_engine::{
    Result,
    arch::{self, Architecture, Dimensions, TensorRole},
    bail, ensure, error,
    gguf::{self, Metadata},
    weights::MAX_DIMENSION,
};
use serde_json::Value;

use super::families::Family;

pub struct Config {
    pub family: &'static Family,
    pub architecture: &'static Architecture,
    pub dimensions: Dimensions,
    pub ties_embeddings: bool,
    /// The row of the position embeddings that a text starts at.
    pub first_position: usize,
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

/// Keys in the style of GPT-2's configuration, each with its usual name.
const SYNONYMS: [(&str, &str); 6] = [
    ("n_embd", "hidden_size"),
    ("n_inner", "intermediate_size"),
    ("n_head", "num_attention_heads"),
    ("n_layer", "num_hidden_layers"),
    ("n_positions", "max_position_embeddings"),
    ("layer_norm_epsilon", "layer_norm_eps"),
];

/// The text model's settings, over those of a model that wraps it, over the defaults.
fn text_settings(json: &Value, mut settings: Value) -> Value {
    for (synonym, key) in SYNONYMS.into_iter().filter(|(synonym, _)| !json[synonym].is_null()) {
        settings[key] = json[synonym].clone();
    }
    for source in [json, &json["text_config"]] {
        for (key, value) in source.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null()) {
            settings[key] = value.clone();
        }
    }
    settings
}

impl Config {
    pub fn read(json: &Value) -> Result<Self> {
        let family = Family::of(json)?;
        let json = text_settings(json, (family.defaults)(json));
        let activation = ["hidden_activation", "hidden_act", "activation_function"]
            .iter()
            .find_map(|key| json[key].as_str());
        if let Some(name) =
            activation.filter(|name| !name.replace("swiglu", "silu").starts_with(family.activation))
        {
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
            first_position: 0,
            json,
            metadata: dimensions.metadata(architecture),
            derived_tensors: Vec::new(),
        };
        (family.configure)(&mut config)?;
        // A family whose layers differ has checked its own list.
        let kind =
            if config.has("attention.sliding_window") { "sliding_attention" } else { "full_attention" };
        config.expect_in_layers("layer_types", |_| kind.into())?;
        config.expect_in_layers("no_rope_layers", |_| 1.into())?;
        // Embedding models that were made from decoders turn off the causal mask by either key.
        if config.json["is_causal"] == false || config.json["use_bidirectional_attention"] == true {
            config.set("attention.causal", false);
        }
        Ok(config)
    }

    /// The name of the model's class in transformers, or "".
    pub fn class(&self) -> &str {
        self.json["architectures"][0].as_str().unwrap_or_default()
    }

    fn prefixed(&self, key: &str) -> String {
        format!("{}.{key}", self.architecture.name)
    }

    /// Sets a key under the architecture's prefix.
    pub fn set(&mut self, key: &str, value: impl Into<gguf::Value>) {
        self.metadata.set(&self.prefixed(key), value);
    }

    pub fn has(&self, key: &str) -> bool {
        self.metadata.0.contains_key(&self.prefixed(key))
    }

    pub fn remove(&mut self, keys: &[&str]) {
        keys.iter().for_each(|key| drop(self.metadata.0.remove(&self.prefixed(key))));
    }

    pub fn remove_rope(&mut self) {
        self.remove(&["rope.dimension_count", "rope.freq_base"]);
    }

    pub fn use_layer_norm(&mut self) {
        self.remove(&["attention.layer_norm_rms_epsilon"]);
        self.set("attention.layer_norm_epsilon", self.dimensions.epsilon);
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

    /// GGUF leaves some settings of each layer to the architecture. A checkpoint that differs in one would run,
    /// and be wrong. The list is removed, so that it is not checked again.
    pub fn expect_in_layers(&mut self, key: &str, expected: impl Fn(u32) -> Value) -> Result<()> {
        let stated = self.json[key].take();
        let differs =
            |&layer: &u32| stated.get(layer as usize).is_some_and(|value| *value != expected(layer));
        if let Some(layer) = (0..self.dimensions.layers).find(differs) {
            bail!(UnsupportedModel, "GGUF cannot express what {key} in config.json says of layer {layer}");
        }
        Ok(())
    }
}
