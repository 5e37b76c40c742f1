//! Structured pruning of FFN channels, attention heads and layers.

use minnow_engine::{ErrorCode::*, Result, arch, format::TensorType, gguf::read_header};
use minnow_toolkit::{
    common::linalg::Workers,
    prune::{
        Kind::{self, *},
        Pruning,
    },
};
use serde_json::{Value, json};

use super::{
    Folder, byte_model, byte_text, deep_byte_model, kl_divergence, quantize::with_edited_weights,
    random_text, text_for,
};
use crate::{architectures::all, support::assert_refused};

fn prune(model: &[u8], ratio: f64, kinds: &[Kind], text: &str) -> Result<(Vec<u8>, Value)> {
    let folder = Folder::new();
    let pruning = Pruning { ratio, kinds: kinds.into(), multiple: 32, calibration: folder.calibration(text) };
    let original = folder.model("model.gguf", model);
    let result = pruning.run(&original, &folder.path("out.gguf"), &Workers::spawn(1), &mut |_, _, _| ())?;
    assert!(result["ratio"].as_f64().unwrap() >= ratio);
    Ok((folder.get("out.gguf"), result))
}

/// Zeroes the values whose indices `is_dead` accepts, in each tensor whose name contains one of `tensors`.
fn zeroed(model: &[u8], tensors: &[&str], is_dead: fn(usize) -> bool) -> Vec<u8> {
    with_edited_weights(model, |name, values| {
        if tensors.iter().any(|ending| name.contains(ending)) {
            values.iter_mut().enumerate().filter(|(at, _)| is_dead(*at)).for_each(|(_, value)| *value = 0.0);
        }
    })
}

#[test]
fn dead_channels_heads_and_layers_are_pruned_at_no_cost() {
    let whole = byte_model(64, 96, TensorType::F32);
    for (model, ratio, removed) in [
        (
            zeroed(&whole, &["ffn_down"], |at| at % 3 == 1),
            0.19,
            json!({ "channels": 32, "headGroups": 0, "layers": [] }),
        ),
        (
            zeroed(&whole, &["attn_output"], |at| at % 64 < 32),
            0.19,
            json!({ "channels": 0, "headGroups": 1, "layers": [] }),
        ),
        (
            zeroed(&whole, &["0.attn_output", "0.ffn_down"], |_| true),
            0.45,
            json!({ "channels": 0, "headGroups": 0, "layers": [0] }),
        ),
    ] {
        let (file, result) = prune(&model, ratio, &Kind::ALL, &byte_text(1)).unwrap();
        assert_eq!(result["removed"], removed);
        assert!(
            file.len() < model.len() && kl_divergence(&[&file], &[&model], &byte_text(2)) < 1e-5,
            "{removed}"
        );
    }
}

#[test]
fn a_layer_stays_if_a_later_one_builds_on_its_small_change() {
    // Only layer 0 writes to the first half of the residual stream, faintly, and layer 2 amplifies that half.
    let model = with_edited_weights(&deep_byte_model(3, 64, 64, TensorType::F32), |name, values| {
        let is_output_projection = name.contains("attn_output") || name.contains("ffn_down");
        let (factors, size) = match name.split('.').nth(1) {
            Some("0") if is_output_projection => ([0.001, 0.0], 64),
            Some("1") if is_output_projection => ([0.0, 0.03], 64),
            Some("2") if name.contains("norm") => ([1000.0, 1.0], 1),
            _ if name == "token_embd.weight" => ([0.0, 1.0], 1),
            _ => return,
        };
        (0..).zip(values).for_each(|(at, value)| *value *= factors[at / size % 64 / 32]);
    });
    let (_, result) = prune(&model, 0.3, &[Layers], &byte_text(1)).unwrap();
    assert_eq!(result["removed"]["layers"], json!([1]));
}

#[test]
fn refitting_compensates_for_a_duplicated_channel() {
    let model = with_edited_weights(&byte_model(64, 96, TensorType::F32), |name, values| {
        if name.contains("ffn_up") || name.contains("ffn_gate") {
            values.copy_within(..32 * 64, 64 * 64);
        }
    });
    let plain = byte_model(64, 96, TensorType::F32);
    // With only a few letters, any channel could stand in for any other.
    let [seen, unseen] = [1, 2].map(|seed| random_text(&String::from_iter('!'..='~'), 20_000, seed));
    let [with_duplicates, without_duplicates] = [model, plain].map(|model| {
        kl_divergence(&[&prune(&model, 0.19, &[Channels], &seen).unwrap().0], &[&model], &unseen)
    });
    assert!(with_duplicates < 0.25 * without_duplicates, "{with_duplicates} {without_duplicates}");
}

#[test]
fn every_architecture_is_pruned_or_refused_and_keeps_its_types() {
    let mut refused = Vec::new();
    for (tiny, kind) in all().iter().flat_map(|tiny| Kind::ALL.map(|kind| (tiny, kind))) {
        match prune(&tiny.file, 0.05, &[kind], &text_for(tiny, 1)) {
            Ok((file, _)) if !tiny.generates() => drop(arch::describe(&read_header(&file).unwrap()).unwrap()),
            Ok((file, _)) => {
                // Losing a part of each block must cost far less than losing the whole.
                let output_projections =
                    [&["ffn_down"][..], &["attn_output"], &["ffn_down", "attn_output"]][kind as usize];
                let ablated = zeroed(&tiny.file, output_projections, |_| true);
                let [part, whole] =
                    [&file, &ablated].map(|file| kl_divergence(&[file], &[&tiny.file], &text_for(tiny, 2)));
                assert!(
                    file.len() < tiny.file.len() && part < 0.5 * whole,
                    "{} {kind:?}: {part} {whole}",
                    tiny.name
                );
            }
            Err(error) => {
                // Its one KV head cannot go, so no ratio is within reach.
                let has_one_group = (tiny.name, kind.name()) == ("gemma-embedding", "heads");
                assert_eq!(
                    error.code,
                    if has_one_group { InvalidArgument } else { UnsupportedModel },
                    "{} {kind:?}: {error}",
                    tiny.name
                );
                refused.push(format!("{} {}", tiny.name, kind.name()));
            }
        }
    }
    assert!(
        refused.iter().all(|name| !name.starts_with("llama"))
            && refused.contains(&"qwen3moe channels".into())
    );
    let (file, _) = prune(&byte_model(64, 96, TensorType::Q4_0), 0.1, &[Channels], &byte_text(1)).unwrap();
    let down = read_header(&file)
        .unwrap()
        .tensors
        .into_iter()
        .find(|it| it.name == "blk.0.ffn_down.weight")
        .unwrap();
    assert_eq!((down.kind, down.shape), (TensorType::Q4_0, vec![64, 64]));
}

#[test]
fn a_ratio_that_cannot_be_met_is_refused() {
    let model = byte_model(64, 96, TensorType::F32);
    assert_refused(prune(&model, 0.6, &[Channels], &byte_text(1)), InvalidArgument, "at most 0.39");
    for ratio in [0.0, 1.0, -0.2, 20.0] {
        assert_refused(prune(&model, ratio, &[Channels], &byte_text(1)), InvalidArgument, "between 0 and 1");
    }
}
