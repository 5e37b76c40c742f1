//! Quantising, pruning, training and importing, on tiny models.

mod corpus;
mod gradients;
mod imports;
mod prune;
mod quantize;
mod train;

use std::{fs, path::PathBuf};

use minnow_engine::{arch::synthetic, format::TensorType, random::Random};
use minnow_native::open::ModelFiles;
use minnow_runtime::LoadOptions;
use minnow_toolkit::{
    calibrate::Calibration,
    common::model_file::SourceModel,
    eval::{LOGIT_ROWS, evaluate},
};
use serde_json::json;
use tempfile::TempDir;

use crate::support::load_weights;

const TEMPLATE: &str = "{% for m in messages %}<s>{{ m.role }}:{{ m.content }}</s>{% endfor %}\
    {% if add_generation_prompt %}<s>assistant:{% endif %}";

struct Folder(TempDir);

impl Folder {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn put(&self, name: &str, bytes: impl AsRef<[u8]>) -> PathBuf {
        fs::write(self.path(name), bytes).unwrap();
        self.path(name)
    }

    fn get(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap()
    }

    fn files(&self, name: &str) -> ModelFiles {
        ModelFiles::find(self.path(name).to_str().unwrap(), &mut |_, _, _| ()).unwrap()
    }

    fn model(&self, name: &str, bytes: &[u8]) -> SourceModel {
        self.put(name, bytes);
        SourceModel::open(self.files(name)).unwrap()
    }

    fn calibration(&self, text: &str) -> Calibration {
        Calibration {
            path: self.put("calibration.txt", text),
            format: None,
            tokens: (text.len() / 2).max(1024),
        }
    }

    fn names(&self) -> Vec<String> {
        let entries = fs::read_dir(self.0.path()).unwrap();
        let mut names: Vec<_> = entries.map(|it| it.unwrap().file_name().into_string().unwrap()).collect();
        names.sort();
        names
    }
}

/// Two layers of random weights, with a token for each byte.
fn byte_model(width: u32, hidden: u32, kind: TensorType) -> Vec<u8> {
    deep_byte_model(2, width, hidden, kind)
}

fn deep_byte_model(layers: u32, width: u32, hidden: u32, kind: TensorType) -> Vec<u8> {
    let mut header =
        synthetic::header(&synthetic::shape(layers, width, hidden, [4, 2], width / 4, 320), kind).unwrap();
    header.metadata.set("tokenizer.chat_template", TEMPLATE);
    synthetic::file(header, 1).unwrap()
}

fn random_text(letters: &str, length: usize, seed: u64) -> String {
    let mut random = Random::new(seed);
    (0..length).map(|_| letters.as_bytes()[random.below(letters.len())] as char).collect()
}

/// Random text for [`byte_model`].
fn byte_text(seed: u64) -> String {
    random_text("eeettaaoinshrdlu  ,.", 2000, seed)
}

/// Random text for the tiny model of each architecture, whose tokenizer has only three ordinary tokens.
fn ab_text(seed: u64) -> String {
    random_text("ab", 2000, seed)
}

/// The vocabularies of llama.cpp's files have a space, and WordPiece needs words.
fn text_for(tiny: &crate::architectures::Tiny, seed: u64) -> String {
    if tiny.is_from_llama_cpp() { random_text("aabb ", 2000, seed) } else { ab_text(seed) }
}

/// The mean KL divergence from `baseline` on `text`. Each list of files is a model and then any LoRA adapter.
fn kl_divergence(files: &[&[u8]], baseline: &[&[u8]], text: &str) -> f64 {
    let [mut model, mut baseline] = [files, baseline].map(|files| {
        let options = json!({ "contextLength": 64, "adapters": vec!["adapter"; files.len() - 1] });
        load_weights(
            files,
            &LoadOptions { outputs: Some(LOGIT_ROWS), ..LoadOptions::from_json(&options).unwrap() },
        )
        .unwrap()
    });
    evaluate(&mut model, Some(&mut baseline), text, 4, &mut |_, _, _| ()).unwrap().comparison.unwrap().kld
}
