//! Finds what a checkpoint does after its last layer: predict a token, embed a text, or score a pair of texts.

use minnow_engine::{
    Result,
    arch::TensorRole,
    bail, ensure, error,
    gguf::{Array, Metadata, ValueType},
};
use minnow_native::Progress;
use serde_json::Value;

use super::{
    checkpoint::Checkpoint,
    config::{Config, size},
};

// The values of GGUF's `pooling_type`.
pub const MEAN_POOLING: u32 = 1;
const CLS_POOLING: u32 = 2;
const LAST_POOLING: u32 = 3;
const RANK_POOLING: u32 = 4;

/// How the names of transformers' classes end, if they have a language model's head or none.
const PLAIN_CLASSES: [&str; 5] =
    ["Model", "ForCausalLM", "ForConditionalGeneration", "ForMaskedLM", "ForPreTraining"];

/// The folders of sentence-transformers' Dense modules, with their names in GGUF.
const DENSE_MODULES: [(&str, &str, TensorRole); 2] =
    [("2_Dense", "dense_2", TensorRole::FirstDense), ("3_Dense", "dense_3", TensorRole::SecondDense)];

/// The prompt that Qwen3-Reranker was trained on, and its answers.
const QWEN3_RERANK_TEMPLATE: &str = "<|im_start|>system\nJudge whether the Document meets the requirements based on \
    the Query and the Instruct provided. Note that the answer can only be \"yes\" or \"no\".<|im_end|>\n\
    <|im_start|>user\n<Instruct>: Given a web search query, retrieve relevant passages that answer the query\n\
    <Query>: {query}\n<Document>: {document}<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n";
const QWEN3_LABELS: [&str; 2] = ["yes", "no"];

pub enum Head {
    Logits,
    /// Pooling, and then a matrix from each of these files.
    Embedding(Vec<(TensorRole, String)>),
    /// A cross-encoder's classifier.
    Classifier,
    /// The LM head's rows for the answers "yes" and "no".
    YesOrNo,
}

impl Head {
    /// Also sets the head's metadata.
    pub fn read(checkpoint: &Checkpoint, config: &mut Config, progress: Progress) -> Result<Self> {
        let (class, architecture) = (config.class(), config.architecture.name);
        if architecture == "bert" && class.ends_with("ForSequenceClassification") {
            let labels = config.json["id2label"].as_object().map_or(2, |labels| labels.len());
            ensure!(
                labels == 1,
                UnsupportedModel,
                "this {class} has {labels} labels, and a reranker has one"
            );
            let label = config.json["id2label"]["0"].as_str().unwrap_or("LABEL_0");
            config.set("classifier.output_labels", Array::of_strings([label]));
            config.set("pooling_type", RANK_POOLING);
            return Ok(Self::Classifier);
        }
        ensure!(
            class.is_empty() || PLAIN_CLASSES.iter().any(|ending| class.ends_with(ending)),
            UnsupportedModel,
            "the head of {class} is not supported; Minnow generates, embeds and reranks"
        );
        // Only its name tells it from a chat model.
        if architecture == "qwen3" && checkpoint.name.to_lowercase().contains("qwen3-reranker") {
            config.set("classifier.output_labels", Array::of_strings(QWEN3_LABELS));
            config.set("pooling_type", RANK_POOLING);
            config.metadata.set("tokenizer.chat_template.rerank", QWEN3_RERANK_TEMPLATE);
            config.metadata.set("tokenizer.chat_templates", Array::of_strings(["rerank"]));
            return Ok(Self::YesOrNo);
        }
        let dense = read_modules(checkpoint, config, progress)?;
        if config.has("pooling_type") {
            return Ok(Self::Embedding(dense));
        }
        ensure!(
            !config.has("attention.causal"),
            UnsupportedModel,
            "a model with no causal mask cannot generate, and no modules.json gives its pooling"
        );
        Ok(Self::Logits)
    }

    /// The tokens whose rows of the LM head become the classifier.
    pub fn label_tokens(&self, metadata: &Metadata) -> Result<Vec<usize>> {
        let Self::YesOrNo = self else { return Ok(Vec::new()) };
        let tokens = metadata
            .require("tokenizer.ggml.tokens", |metadata, key| metadata.array(key, ValueType::String))?;
        let find = |label: &&str| {
            let found = tokens.items().position(|token| token == label.as_bytes());
            found.ok_or_else(|| error!(CorruptModel, "the reranker's vocabulary has no token \"{label}\""))
        };
        QWEN3_LABELS.iter().map(find).collect()
    }
}

/// Sets the metadata for a sentence-transformers checkpoint's modules, and returns the Dense ones' files.
fn read_modules(
    checkpoint: &Checkpoint,
    config: &mut Config,
    progress: Progress,
) -> Result<Vec<(TensorRole, String)>> {
    let mut dense = Vec::new();
    for module in checkpoint.json("modules.json", progress)?.as_array().into_iter().flatten() {
        let kind = module["type"].as_str().and_then(|path| path.rsplit('.').next());
        match (kind, DENSE_MODULES.get(dense.len())) {
            (Some("Transformer" | "Normalize"), _) => {}
            (Some("Pooling"), _) => {
                config.set(
                    "pooling_type",
                    pooling(&checkpoint.required_json("1_Pooling/config.json", progress)?)?,
                );
            }
            // llama.cpp loads these for no other architecture.
            (Some("Dense"), Some(&(folder, name, role)))
                if module["path"] == folder && config.architecture.name == "gemma-embedding" =>
            {
                let settings = checkpoint.required_json(&format!("{folder}/config.json"), progress)?;
                ensure!(
                    settings["bias"] == false
                        && settings["activation_function"]
                            .as_str()
                            .is_some_and(|name| name.ends_with(".Identity")),
                    UnsupportedModel,
                    "a Dense module with a bias or an activation cannot be converted"
                );
                config.set(&format!("{name}_feat_in"), size(&settings, "in_features", None)?);
                config.set(&format!("{name}_feat_out"), size(&settings, "out_features", None)?);
                dense.push((role, format!("{folder}/model.safetensors")));
            }
            _ => bail!(UnsupportedModel, "the module {} is not supported", module["type"]),
        }
    }
    Ok(dense)
}

fn pooling(settings: &Value) -> Result<u32> {
    let mut modes: Vec<_> = settings["pooling_mode"].as_str().into_iter().collect();
    let flags = settings.as_object().into_iter().flatten().filter(|(_, value)| **value == true);
    modes.extend(flags.filter_map(|(key, _)| key.strip_prefix("pooling_mode_")));
    Ok(match modes[..] {
        ["mean" | "mean_tokens"] => MEAN_POOLING,
        ["cls" | "cls_token"] => CLS_POOLING,
        ["lasttoken"] => LAST_POOLING,
        _ => bail!(UnsupportedModel, "the pooling {modes:?} is not supported"),
    })
}
