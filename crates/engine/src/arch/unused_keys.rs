//! Refuses metadata that would change the forward pass, and that the architecture did not read.
//!
//! Published files carry many keys that only describe the model, or that give the size of a tensor, which the tensor's
//! own shape checks. So a key counts only if its name says that it sets some part of the computation.

use super::keys::Keys;
use crate::{Result, bail, gguf::Value};

const COMPUTING: [&str; 14] = [
    "attention.",
    "rope.",
    "scale",
    "softcap",
    "clamp",
    "norm",
    "activation",
    "residual",
    "window",
    "loop",
    "pooling",
    "gating",
    "expert_group",
    "_length_out",
];

/// Keys that start so set nothing in a model that did not ask for them.
const INERT: [&str; 12] = [
    // Of the towers, whose tensors are refused in their turn.
    "vision.",
    "audio.",
    "mm.",
    // A converter may write the epsilons of both LayerNorm and RMSNorm.
    "attention.layer_norm_epsilon",
    "attention.layer_norm_rms_epsilon",
    "rope.scaling.finetuned",
    // These matter only to YaRN, which reads them.
    "rope.scaling.yarn_beta_fast",
    "rope.scaling.yarn_beta_slow",
    // M-RoPE's axes all have the same position in text.
    "rope.dimension_sections",
    "rope.mrope_section",
    "rope.mrope_interleaved",
    // A recurrence's tensors give these.
    "ssm.",
];

/// Whether a value asks for what happens anyway.
fn is_neutral(keys: Keys, name: &str, value: &Value) -> bool {
    let number = match *value {
        Value::Int(int, _) => Some(int as f64),
        Value::Float(float, _) => Some(float),
        _ => None,
    };
    let of_other_layers = name.strip_suffix("_swa").and_then(|name| keys.value(name));
    match name {
        "attention.sliding_window" => {
            let context = keys.int("context_length").ok().flatten();
            number.zip(context).is_some_and(|(size, context)| size == 0.0 || size >= context as f64)
        }
        // The chosen experts' weights are a softmax that sums to 1.
        "expert_weights_norm" | "norm_top_k_prob" => *value == Value::Bool(true),
        "expert_gating_func" | "expert_weights_scale" | "expert_group_count" | "expert_group_used_count" => {
            number.is_some_and(|number| number == 0.0 || number == 1.0)
        }
        // Zero switches a setting off.
        _ => number == Some(0.0) || of_other_layers == Some(value),
    }
}

/// Call it once the architecture has asked for all that it uses.
pub fn refuse_unused_keys(keys: Keys) -> Result<()> {
    for (key, value) in &keys.metadata.0 {
        let Some(name) = key.strip_prefix(keys.prefix).and_then(|rest| rest.strip_prefix('.')) else {
            continue;
        };
        let computes = COMPUTING.iter().any(|word| name.contains(word))
            && !INERT.iter().any(|start| name.starts_with(start));
        let was_asked = keys.asked.borrow().contains(key);
        if computes && !was_asked && !is_neutral(keys, name, value) {
            bail!(
                UnsupportedModel,
                "the model has a setting that Minnow would not obey, {key}, so it cannot run"
            );
        }
    }
    Ok(())
}
