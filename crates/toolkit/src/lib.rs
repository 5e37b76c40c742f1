//! Native tools that make, shrink, train, measure and publish GGUF models.
//!
//! | Module      | What it does                                                                 |
//! |-------------|------------------------------------------------------------------------------|
//! | `convert`   | Hugging Face checkpoints and PEFT LoRA adapters to GGUF                      |
//! | `calibrate` | Activation statistics on sample text: importance matrices and Hessians       |
//! | `quantize`  | Post-training quantization: round-to-nearest, importance matrix, AWQ, GPTQ   |
//! | `prune`     | Structured pruning of FFN channels, attention heads and layers               |
//! | `train`     | LoRA fine-tuning and distillation, with AdamW                                |
//! | `merge`     | Folds a LoRA adapter into its base model                                     |
//! | `eval`      | Perplexity, KL divergence and prompt suites                                  |
//! | `publish`   | Shards, signing keys and signed manifests                                    |
//! | `common`    | What several tools share                                                     |
//!
//! The default feature `linalg` brings `faer` and the tools that need dense linear algebra. `convert`, `eval`
//! and `publish` build without it.

#[cfg(feature = "linalg")]
pub mod calibrate;
pub mod common;
pub mod convert;
pub mod eval;
#[cfg(feature = "linalg")]
pub mod merge;
#[cfg(feature = "linalg")]
pub mod prune;
pub mod publish;
#[cfg(feature = "linalg")]
pub mod quantize;
#[cfg(feature = "linalg")]
pub mod train;
