//! Conversion of small Hugging Face checkpoints to GGUF. The command's tests compare a real model with
//! llama.cpp's files.

use std::{collections::BTreeMap, fs, path::Path};

use minnow_engine::{ErrorCode::*, Result, format::TensorType, gguf::read_header};
use minnow_toolkit::convert::convert;
use safetensors::{Dtype, tensor::TensorView};
use serde_json::{Value, json};

use crate::support::{assert_close, assert_refused, generate, load, tensor_bytes};

struct Checkpoint {
    config: Value,
    tokenizer: Value,
    /// Every value in a row is the row's number.
    shapes: BTreeMap<String, Vec<usize>>,
}

impl Checkpoint {
    fn new() -> Self {
        let layer = [
            ("input_layernorm", vec![32]),
            ("post_attention_layernorm", vec![32]),
            ("self_attn.q_proj", vec![16, 32]),
            ("self_attn.k_proj", vec![8, 32]),
            ("self_attn.v_proj", vec![8, 32]),
            ("self_attn.o_proj", vec![32, 16]),
            ("mlp.gate_proj", vec![64, 32]),
            ("mlp.up_proj", vec![64, 32]),
            ("mlp.down_proj", vec![32, 64]),
        ];
        let ends = [("model.embed_tokens", vec![6, 32]), ("lm_head", vec![6, 32]), ("model.norm", vec![32])];
        let layer = layer.map(|(name, shape)| (format!("model.layers.0.{name}.weight"), shape));
        Self {
            config: json!({
                "model_type": "llama", "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "head_dim": 8,
                "num_attention_heads": 2, "num_key_value_heads": 1, "vocab_size": 6, "eos_token_id": [3],
            }),
            tokenizer: json!({
                "model": { "type": "BPE", "vocab": { "a": 0, "b": 1, "ab": 2 }, "merges": [["a", "b"]] },
                "added_tokens": [{ "id": 3, "content": "<end>", "special": true }],
                "pre_tokenizer": { "type": "ByteLevel" },
            }),
            shapes: layer
                .into_iter()
                .chain(ends.map(|(name, shape)| (format!("{name}.weight"), shape)))
                .collect(),
        }
    }

    /// Writes the checkpoint as two shards.
    fn write(&self, folder: &Path) {
        let values = |shape: &Vec<usize>| {
            (0..shape[0])
                .flat_map(|row| (row as f32).to_le_bytes().repeat(*shape.get(1).unwrap_or(&1)))
                .collect()
        };
        let tensors: Vec<(_, _, Vec<u8>)> =
            self.shapes.iter().map(|(name, shape)| (name, shape, values(shape))).collect();
        let mut index = json!({ "weight_map": {} });
        for (shard, tensors) in tensors.chunks(7).enumerate() {
            let file = format!("{shard}.safetensors");
            tensors.iter().for_each(|tensor| index["weight_map"][tensor.0] = json!(file));
            let views = tensors.iter().map(|(name, shape, bytes)| {
                (name, TensorView::new(Dtype::F32, shape.to_vec(), bytes).unwrap())
            });
            fs::write(folder.join(file), safetensors::serialize(views, None).unwrap()).unwrap();
        }
        for (name, json) in
            [("config", &self.config), ("tokenizer", &self.tokenizer), ("model.safetensors.index", &index)]
        {
            fs::write(folder.join(format!("{name}.json")), json.to_string()).unwrap();
        }
    }

    /// Also checks that a failure leaves the old output, and nothing else.
    fn convert(&self, kind: TensorType) -> Result<Vec<u8>> {
        let [source, output] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        let target = output.path().join("model.gguf");
        fs::write(&target, "old").unwrap();
        self.write(source.path());
        let result = convert(source.path().to_str().unwrap(), &target, kind, &mut |_, _, _| ());
        let written = fs::read(&target).unwrap();
        assert_eq!((fs::read_dir(output.path()).unwrap().count(), written == b"old"), (1, result.is_err()));
        result.map(|_| written)
    }
}

fn floats(file: &[u8], name: &str) -> Vec<f32> {
    tensor_bytes(file, &read_header(file).unwrap(), name)
        .as_chunks()
        .0
        .iter()
        .copied()
        .map(f32::from_le_bytes)
        .collect()
}

#[test]
fn q_and_k_rows_are_permuted_for_rope_and_the_result_runs() {
    let file = Checkpoint::new().convert(TensorType::F32).unwrap();
    let rows = |name| floats(&file, name).into_iter().step_by(32).map(|row| row as u32).collect::<Vec<_>>();
    assert_eq!(rows("blk.0.attn_q.weight"), [0, 4, 1, 5, 2, 6, 3, 7, 8, 12, 9, 13, 10, 14, 11, 15]);
    assert_eq!(rows("blk.0.attn_k.weight"), [0, 4, 1, 5, 2, 6, 3, 7]);
    assert_eq!(rows("blk.0.attn_v.weight"), [0, 1, 2, 3, 4, 5, 6, 7]);
    let mut model = load(&[&file], Value::Null).unwrap();
    assert_eq!(model.loaded.tokenizer.end_tokens(), [3]);
    assert_eq!(
        generate(&mut model, json!({ "prompt": "abba" }), json!({ "maxTokens": 1 })).unwrap().prompt_tokens,
        3
    );
    assert_refused(generate(&mut model, json!("hi"), Value::Null), Template, "no chat template");
}

#[test]
fn q4_0_keeps_more_bits_in_the_lm_head_and_in_rows_shorter_than_a_block() {
    let header = read_header(&Checkpoint::new().convert(TensorType::Q4_0).unwrap()).unwrap();
    let kind = |name: &str| {
        header.tensors.iter().find(|tensor| tensor.name == format!("{name}.weight")).unwrap().kind.name()
    };
    let names = ["token_embd", "output", "blk.0.attn_output", "blk.0.ffn_down", "output_norm"];
    assert_eq!(names.map(kind), ["Q4_0", "Q8_0", "F16", "Q4_0", "F32"]);
}

#[test]
fn llama3_rope_scaling_becomes_frequency_factors() {
    let mut checkpoint = Checkpoint::new();
    checkpoint.config["rope_scaling"] = json!({
        "rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 1024,
    });
    // The third pair turns 1024 / (200π) = 1.6297 times, which is 0.2099 of the way from 1 to 4.
    let expected = [1.0, 1.0, 1.0 / (0.2099 + 0.7901 / 8.0), 8.0];
    for (found, expected) in
        floats(&checkpoint.convert(TensorType::F16).unwrap(), "rope_freqs.weight").into_iter().zip(expected)
    {
        assert_close(found.into(), expected, 1e-3, "frequency factor");
    }
}

#[test]
fn checkpoints_that_would_be_misread_are_refused() {
    let check = |change: fn(&mut Checkpoint), code, cause| {
        let mut checkpoint = Checkpoint::new();
        change(&mut checkpoint);
        assert_refused(checkpoint.convert(TensorType::F16), code, cause);
    };
    check(|it| it.config["model_type"] = json!("t5"), UnsupportedModel, "\"t5\"");
    check(|it| it.config["hidden_act"] = json!("gelu"), UnsupportedModel, "gelu");
    check(|it| it.config["rope_scaling"] = json!({ "type": "dynamic" }), UnsupportedModel, "dynamic");
    check(|it| it.config["hidden_size"] = json!("32"), CorruptModel, "hidden_size");
    check(|it| it.config["intermediate_size"] = json!(32), CorruptModel, "shape");
    check(|it| it.config["vocab_size"] = json!(2), CorruptModel, "token 2");
    check(
        |it| it.tokenizer["pre_tokenizer"] = json!({ "type": "Metaspace" }),
        UnsupportedModel,
        "byte-level",
    );
    check(|it| drop(it.shapes.remove("lm_head.weight")), CorruptModel, "no output head");
    check(
        |it| drop(it.shapes.insert("model.layers.0.input_layernorm.bias".into(), vec![16])),
        UnsupportedModel,
        "bias",
    );
    assert_refused(Checkpoint::new().convert(TensorType::Q4K), InvalidArgument, "Q4_K");
}
