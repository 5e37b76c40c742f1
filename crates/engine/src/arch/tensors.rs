//! The table of tensor names, in GGUF and in Hugging Face checkpoints, which the loader and the converter
//! share.

use alloc::{format, string::String};

/// Each entry is a role, its name in GGUF, and its names in checkpoints. `#` stands for the layer number,
/// which the checkpoint names leave out.
macro_rules! roles {
    ($($role:ident = $name:literal $($alias:literal)*,)+) => {
        /// What a tensor is for, whatever a file calls it.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        pub enum TensorRole {
            $($role,)+
        }

        impl TensorRole {
            fn pattern(self) -> &'static str {
                [$($name),+][self as usize]
            }

            /// The default role of a checkpoint's tensor, from its name without the layer prefix or the
            /// `.weight` or `.bias` suffix.
            pub fn of_checkpoint_tensor(name: &str) -> Option<Self> {
                const ALIASES: &[(TensorRole, &[&str])] = &[$((TensorRole::$role, &[$($alias),*])),+];
                ALIASES.iter().find(|(_, aliases)| aliases.contains(&name)).map(|&(role, _)| role)
            }
        }
    };
}

roles! {
    Embedding = "token_embd" "embed_tokens" "embeddings.word_embeddings" "wte" "embeddings",
    Positions = "position_embd" "embeddings.position_embeddings" "wpe",
    TokenTypes = "token_types" "embeddings.token_type_embeddings",
    EmbeddingNorm = "token_embd_norm" "embeddings.LayerNorm" "embedding_norm" "emb_ln",
    PerLayerEmbedding = "per_layer_token_embd" "embed_tokens_per_layer",
    PerLayerProjection = "per_layer_model_proj" "per_layer_model_projection",
    PerLayerProjectionNorm = "per_layer_proj_norm" "per_layer_projection_norm",
    RopeFactors = "rope_freqs",
    LongRopeFactors = "rope_factors_long",
    ShortRopeFactors = "rope_factors_short",
    AttentionNorm = "blk.#.attn_norm" "input_layernorm" "operator_norm" "ln_1",
    Query = "blk.#.attn_q" "self_attn.q_proj" "attention.self.query",
    Key = "blk.#.attn_k" "self_attn.k_proj" "attention.self.key",
    Value = "blk.#.attn_v" "self_attn.v_proj" "attention.self.value",
    QueryKeyValue = "blk.#.attn_qkv" "self_attn.qkv_proj" "linear_attn.in_proj_qkv" "attn.c_attn" "attn.Wqkv",
    QueryNorm = "blk.#.attn_q_norm" "self_attn.q_norm" "self_attn.q_layernorm",
    KeyNorm = "blk.#.attn_k_norm" "self_attn.k_norm" "self_attn.k_layernorm",
    AttentionOutput = "blk.#.attn_output" "self_attn.o_proj" "self_attn.out_proj" "attention.output.dense" "attn.c_proj"
        "attn.out_proj",
    ShortConvInput = "blk.#.shortconv.in_proj" "conv.in_proj",
    ShortConvWeight = "blk.#.shortconv.conv" "conv.conv",
    ShortConvOutput = "blk.#.shortconv.out_proj" "conv.out_proj",
    SsmConv = "blk.#.ssm_conv1d" "linear_attn.conv1d" "mixer.conv1d",
    SsmA = "blk.#.ssm_a" "linear_attn.A_log" "mixer.A_log",
    DeltaNetDecay = "blk.#.ssm_alpha" "linear_attn.in_proj_a",
    SsmTimeStepBias = "blk.#.ssm_dt.bias" "linear_attn.dt_bias" "mixer.dt_bias",
    DeltaNetQkvGate = "blk.#.attn_qkv_gate",
    DeltaNetBetaDecay = "blk.#.ssm_beta_alpha",
    DeltaNetBeta = "blk.#.ssm_beta" "linear_attn.in_proj_b",
    SsmNorm = "blk.#.ssm_norm" "linear_attn.norm" "mixer.norm",
    DeltaNetGate = "blk.#.attn_gate" "linear_attn.in_proj_z",
    SsmOutput = "blk.#.ssm_out" "linear_attn.out_proj" "mixer.out_proj",
    SsmInput = "blk.#.ssm_in" "mixer.in_proj",
    SsmSelection = "blk.#.ssm_x",
    SsmTimeStep = "blk.#.ssm_dt",
    SsmTimeStepNorm = "blk.#.ssm_dt_norm",
    SsmBNorm = "blk.#.ssm_b_norm",
    SsmCNorm = "blk.#.ssm_c_norm",
    SsmD = "blk.#.ssm_d" "mixer.D",
    TimeMixShifts = "blk.#.time_mix_lerp_fused",
    TimeMixReceptance = "blk.#.time_mix_receptance",
    TimeMixKey = "blk.#.time_mix_key",
    TimeMixValue = "blk.#.time_mix_value",
    TimeMixDecayBias = "blk.#.time_mix_w0",
    TimeMixDecayDown = "blk.#.time_mix_w1",
    TimeMixDecayUp = "blk.#.time_mix_w2",
    TimeMixRateBias = "blk.#.time_mix_a0",
    TimeMixRateDown = "blk.#.time_mix_a1",
    TimeMixRateUp = "blk.#.time_mix_a2",
    TimeMixValueGateBias = "blk.#.time_mix_v0",
    TimeMixValueGateDown = "blk.#.time_mix_v1",
    TimeMixValueGateUp = "blk.#.time_mix_v2",
    TimeMixGateDown = "blk.#.time_mix_g1",
    TimeMixGateUp = "blk.#.time_mix_g2",
    TimeMixRemovalKey = "blk.#.time_mix_k_k",
    TimeMixReplacementKey = "blk.#.time_mix_k_a",
    TimeMixBonus = "blk.#.time_mix_r_k",
    TimeMixNorm = "blk.#.time_mix_ln",
    TimeMixOutput = "blk.#.time_mix_output",
    ChannelMixNorm = "blk.#.attn_norm_2",
    ChannelMixShift = "blk.#.channel_mix_lerp_k",
    ChannelMixUp = "blk.#.channel_mix_key",
    ChannelMixDown = "blk.#.channel_mix_value",
    PostAttentionNorm = "blk.#.post_attention_norm",
    AttentionResidualNorm = "blk.#.attn_output_norm" "attention.output.LayerNorm" "norm1",
    FeedForwardNorm = "blk.#.ffn_norm" "post_attention_layernorm" "pre_feedforward_layernorm" "ffn_norm" "ln_2",
    FalconFeedForwardNorm = "blk.#.ffn_norm",
    Gate = "blk.#.ffn_gate" "mlp.gate_proj" "feed_forward.w1" "mlp.fc12",
    Up = "blk.#.ffn_up" "mlp.up_proj" "mlp.gate_up_proj" "feed_forward.w3" "intermediate.dense" "mlp.c_fc"
        "mlp.fc11",
    Down = "blk.#.ffn_down" "mlp.down_proj" "feed_forward.w2" "output.dense" "mlp.c_proj" "mlp.fc2",
    Router = "blk.#.ffn_gate_inp" "mlp.gate" "feed_forward.gate",
    ExpertGates = "blk.#.ffn_gate_exps" "mlp.experts.gate_proj" "mlp.experts.w1",
    ExpertUps = "blk.#.ffn_up_exps" "mlp.experts.up_proj" "mlp.experts.w3",
    ExpertDowns = "blk.#.ffn_down_exps" "mlp.experts.down_proj" "mlp.experts.w2",
    ExpertSelection = "blk.#.exp_probs_b" "feed_forward.expert_bias",
    SharedExpertGate = "blk.#.ffn_gate_shexp",
    SharedExpertUp = "blk.#.ffn_up_shexp",
    SharedExpertDown = "blk.#.ffn_down_shexp",
    PostFeedForwardNorm = "blk.#.post_ffw_norm" "post_feedforward_layernorm",
    FeedForwardResidualNorm = "blk.#.layer_output_norm" "output.LayerNorm" "norm2",
    PerLayerGate = "blk.#.inp_gate" "per_layer_input_gate",
    PerLayerDown = "blk.#.proj" "per_layer_projection",
    PerLayerPostNorm = "blk.#.post_norm" "post_per_layer_input_norm",
    LayerScale = "blk.#.layer_output_scale" "layer_scalar",
    OutputNorm = "output_norm" "norm" "ln_f" "norm_f",
    Output = "output" "lm_head",
    FirstDense = "dense_2",
    SecondDense = "dense_3",
    Pooler = "cls" "pooler.dense" "classifier.dense",
    Classifier = "cls.output" "classifier" "classifier.out_proj",
    WhisperEmbedding = "decoder.token_embedding",
    WhisperOutputNorm = "decoder.ln",
}

impl TensorRole {
    fn with_suffix(self, layer: usize, suffix: &str) -> String {
        match self.pattern().split_once('#') {
            Some((before, after)) => format!("{before}{layer}{after}{suffix}"),
            None => format!("{}{suffix}", self.pattern()),
        }
    }

    /// The name in GGUF. Roles outside the layers ignore `layer`.
    pub fn name(self, layer: usize) -> String {
        let has_no_suffix =
            matches!(self, Self::SsmA | Self::SsmTimeStepBias | Self::SsmD | Self::FalconFeedForwardNorm);
        self.with_suffix(layer, if has_no_suffix { "" } else { ".weight" })
    }

    pub fn is_in_layer(self) -> bool {
        self.pattern().contains('#')
    }

    pub fn bias_name(self, layer: usize) -> String {
        self.with_suffix(layer, ".bias")
    }
}
