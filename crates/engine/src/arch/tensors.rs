//! The table of tensor names that the loader and the converter share.

use alloc::{format, string::String};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Role {
    Embedding,
    RopeDivisors,
    AttentionNorm,
    Query,
    Key,
    Value,
    AttentionOutput,
    FeedForwardNorm,
    Gate,
    Up,
    Down,
    OutputNorm,
    Output,
}

/// The role, its name in GGUF, and its name in a checkpoint. `#` is the layer.
const NAMES: [(Role, &str, Option<&str>); 13] = [
    (Role::Embedding, "token_embd", Some("model.embed_tokens")),
    (Role::RopeDivisors, "rope_freqs", None),
    (Role::AttentionNorm, "blk.#.attn_norm", Some("model.layers.#.input_layernorm")),
    (Role::Query, "blk.#.attn_q", Some("model.layers.#.self_attn.q_proj")),
    (Role::Key, "blk.#.attn_k", Some("model.layers.#.self_attn.k_proj")),
    (Role::Value, "blk.#.attn_v", Some("model.layers.#.self_attn.v_proj")),
    (Role::AttentionOutput, "blk.#.attn_output", Some("model.layers.#.self_attn.o_proj")),
    (Role::FeedForwardNorm, "blk.#.ffn_norm", Some("model.layers.#.post_attention_layernorm")),
    (Role::Gate, "blk.#.ffn_gate", Some("model.layers.#.mlp.gate_proj")),
    (Role::Up, "blk.#.ffn_up", Some("model.layers.#.mlp.up_proj")),
    (Role::Down, "blk.#.ffn_down", Some("model.layers.#.mlp.down_proj")),
    (Role::OutputNorm, "output_norm", Some("model.norm")),
    (Role::Output, "output", Some("lm_head")),
];

impl Role {
    /// The name in GGUF. Roles outside the layers ignore `layer`.
    pub fn name(self, layer: usize) -> String {
        let pattern = NAMES[self as usize].1;
        match pattern.split_once('#') {
            Some((before, after)) => format!("{before}{layer}{after}.weight"),
            None => format!("{pattern}.weight"),
        }
    }

    /// The role of a checkpoint's tensor, and its layer if it has one.
    pub fn of_checkpoint_tensor(name: &str) -> Option<(Self, Option<usize>)> {
        let name = name.strip_suffix(".weight")?;
        NAMES.iter().find_map(|&(role, _, pattern)| match pattern?.split_once('#') {
            Some((before, after)) => {
                Some((role, Some(name.strip_prefix(before)?.strip_suffix(after)?.parse().ok()?)))
            }
            None => (pattern? == name).then_some((role, None)),
        })
    }
}
