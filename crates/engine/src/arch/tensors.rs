//! The table of tensor names that the loader and the converter share.

use alloc::{format, string::String};

/// A role, its name in GGUF, and its names in checkpoints. `#` is the layer, which a checkpoint's names leave out.
macro_rules! roles {
    ($($role:ident = $name:literal $($alias:literal)*,)+) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        pub enum Role {
            $($role,)+
        }

        impl Role {
            fn pattern(self) -> &'static str {
                [$($name),+][self as usize]
            }

            /// The usual role of a checkpoint's tensor, from its name without the layer or the ending.
            pub fn of_checkpoint_tensor(name: &str) -> Option<Self> {
                const ALIASES: &[(Role, &[&str])] = &[$((Role::$role, &[$($alias),*])),+];
                ALIASES.iter().find(|(_, aliases)| aliases.contains(&name)).map(|&(role, _)| role)
            }
        }
    };
}

roles! {
    Embedding = "token_embd" "embed_tokens" "embeddings.word_embeddings",
    Positions = "position_embd" "embeddings.position_embeddings",
    Segments = "token_types" "embeddings.token_type_embeddings",
    EmbeddingNorm = "token_embd_norm" "embeddings.LayerNorm" "embedding_norm",
    SideTable = "per_layer_token_embd" "embed_tokens_per_layer",
    SideProjection = "per_layer_model_proj" "per_layer_model_projection",
    SideInputNorm = "per_layer_proj_norm" "per_layer_projection_norm",
    RopeDivisors = "rope_freqs",
    LongRopeDivisors = "rope_factors_long",
    ShortRopeDivisors = "rope_factors_short",
    AttentionNorm = "blk.#.attn_norm" "input_layernorm" "operator_norm",
    Query = "blk.#.attn_q" "self_attn.q_proj" "attention.self.query",
    Key = "blk.#.attn_k" "self_attn.k_proj" "attention.self.key",
    Value = "blk.#.attn_v" "self_attn.v_proj" "attention.self.value",
    QueryKeyValue = "blk.#.attn_qkv" "self_attn.qkv_proj" "linear_attn.in_proj_qkv",
    QueryNorm = "blk.#.attn_q_norm" "self_attn.q_norm" "self_attn.q_layernorm",
    KeyNorm = "blk.#.attn_k_norm" "self_attn.k_norm" "self_attn.k_layernorm",
    AttentionOutput = "blk.#.attn_output" "self_attn.o_proj" "self_attn.out_proj" "attention.output.dense",
    ConvolutionInput = "blk.#.shortconv.in_proj" "conv.in_proj",
    ConvolutionTaps = "blk.#.shortconv.conv" "conv.conv",
    ConvolutionOutput = "blk.#.shortconv.out_proj" "conv.out_proj",
    RecurrenceTaps = "blk.#.ssm_conv1d" "linear_attn.conv1d",
    RecurrenceRates = "blk.#.ssm_a" "linear_attn.A_log",
    RecurrenceDecay = "blk.#.ssm_alpha" "linear_attn.in_proj_a",
    RecurrenceBias = "blk.#.ssm_dt.bias" "linear_attn.dt_bias",
    RecurrenceStrength = "blk.#.ssm_beta" "linear_attn.in_proj_b",
    RecurrenceNorm = "blk.#.ssm_norm" "linear_attn.norm",
    RecurrenceGate = "blk.#.attn_gate" "linear_attn.in_proj_z",
    RecurrenceOutput = "blk.#.ssm_out" "linear_attn.out_proj",
    AfterAttentionNorm = "blk.#.post_attention_norm",
    AttentionSumNorm = "blk.#.attn_output_norm" "attention.output.LayerNorm",
    FeedForwardNorm = "blk.#.ffn_norm" "post_attention_layernorm" "pre_feedforward_layernorm" "ffn_norm",
    Gate = "blk.#.ffn_gate" "mlp.gate_proj" "feed_forward.w1",
    Up = "blk.#.ffn_up" "mlp.up_proj" "mlp.gate_up_proj" "feed_forward.w3" "intermediate.dense",
    Down = "blk.#.ffn_down" "mlp.down_proj" "feed_forward.w2" "output.dense",
    Router = "blk.#.ffn_gate_inp" "mlp.gate",
    ExpertGates = "blk.#.ffn_gate_exps" "mlp.experts.gate_proj",
    ExpertUps = "blk.#.ffn_up_exps" "mlp.experts.up_proj",
    ExpertDowns = "blk.#.ffn_down_exps" "mlp.experts.down_proj",
    AfterFeedForwardNorm = "blk.#.post_ffw_norm" "post_feedforward_layernorm",
    FeedForwardSumNorm = "blk.#.layer_output_norm" "output.LayerNorm",
    SideGate = "blk.#.inp_gate" "per_layer_input_gate",
    SideDown = "blk.#.proj" "per_layer_projection",
    SideNorm = "blk.#.post_norm" "post_per_layer_input_norm",
    LayerScale = "blk.#.layer_output_scale" "layer_scalar",
    OutputNorm = "output_norm" "norm",
    Output = "output" "lm_head",
}

impl Role {
    fn with_ending(self, layer: usize, ending: &str) -> String {
        match self.pattern().split_once('#') {
            Some((before, after)) => format!("{before}{layer}{after}{ending}"),
            None => format!("{}{ending}", self.pattern()),
        }
    }

    /// The name in GGUF. Roles outside the layers ignore `layer`.
    pub fn name(self, layer: usize) -> String {
        self.with_ending(
            layer,
            if matches!(self, Self::RecurrenceRates | Self::RecurrenceBias) { "" } else { ".weight" },
        )
    }

    pub fn is_in_layer(self) -> bool {
        self.pattern().contains('#')
    }

    pub fn bias_name(self, layer: usize) -> String {
        self.with_ending(layer, ".bias")
    }
}
