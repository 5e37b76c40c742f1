//! Refuses metadata that would change the forward pass, and that the architecture did not read.
//!
//! Published files carry many keys that only describe the model, or that give the size of a tensor, which its
//! own shape checks. So a key counts only if its name says that it affects the computation.

use super::keys::ArchKeys;
use crate::{Result, bail, gguf::Value};

/// A key whose name contains one of these is taken to affect the forward pass.
const FORWARD_PASS_WORDS: [&str; 14] = [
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

/// Keys with these prefixes have no effect on a model whose architecture does not read them.
const IGNORED_PREFIXES: [&str; 12] = [
    // Settings of multimodal encoders, whose tensors are refused separately.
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
    // The shapes of a recurrent layer's tensors imply these.
    "ssm.",
];

/// Whether a value asks for the behaviour that the engine has anyway.
fn is_neutral(keys: ArchKeys, name: &str, value: &Value) -> bool {
    let number = match *value {
        Value::Int(int, _) => Some(int as f64),
        Value::Float(float, _) => Some(float),
        _ => None,
    };
    let global_value = name.strip_suffix("_swa").and_then(|name| keys.value(name));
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
        _ => number == Some(0.0) || global_value == Some(value),
    }
}

/// Call this after the architecture has read every key that it uses.
pub fn refuse_unused_keys(keys: ArchKeys) -> Result<()> {
    for (key, value) in &keys.metadata.0 {
        let Some(name) = key.strip_prefix(keys.prefix).and_then(|rest| rest.strip_prefix('.')) else {
            continue;
        };
        let affects_forward_pass = FORWARD_PASS_WORDS.iter().any(|word| name.contains(word))
            && !IGNORED_PREFIXES.iter().any(|start| name.starts_with(start));
        let was_read = keys.read.borrow().contains(key);
        if affects_forward_pass && !was_read && !is_neutral(keys, name, value) {
            bail!(
                UnsupportedModel,
                "the model has a setting that Minnow would not obey, {key}, so it cannot run"
            );
        }
    }
    Ok(())
}
