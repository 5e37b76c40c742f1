//! Post-training quantisation: round-to-nearest (RTN), importance matrix, AWQ and GPTQ, and size budgets.

use minnow_engine::{
    ErrorCode::*,
    Result,
    format::TensorType,
    gguf::{TensorInfo, read_header},
};
use minnow_toolkit::{
    common::linalg::Workers,
    quantize::{MIXES, Method, Mix, Quantization, Size},
};

use super::{Folder, byte_model, byte_text, kl_divergence, text_for};
use crate::{
    architectures::all,
    support::{assemble, assert_refused, load, tensor_bytes},
};

pub fn values(file: &[u8], name: &str) -> Vec<f32> {
    let header = read_header(file).unwrap();
    let tensor = header.tensors.iter().find(|tensor| tensor.name == name).unwrap();
    let mut values = vec![0.0; tensor.elements() as usize];
    tensor.kind.decode(tensor_bytes(file, &header, name), &mut values);
    values
}

/// The model in F32, after `change` has edited each tensor's values.
pub fn with_edited_weights(file: &[u8], change: impl Fn(&str, &mut [f32])) -> Vec<u8> {
    let mut header = read_header(file).unwrap();
    for tensor in &mut header.tensors {
        *tensor = TensorInfo::new(tensor.name.clone(), tensor.shape.clone(), TensorType::F32).unwrap();
    }
    assemble(header, |name| {
        let mut values = values(file, name);
        change(name, &mut values);
        values.iter().flat_map(|value| value.to_le_bytes()).collect()
    })
}

pub fn dequantised(file: &[u8]) -> Vec<u8> {
    with_edited_weights(file, |_, _| ())
}

/// A model with activation outliers: as in trained models, a few channels are far larger than the rest.
fn model_with_outliers(width: u32, hidden: u32) -> Vec<u8> {
    with_edited_weights(&byte_model(width, hidden, TensorType::F32), |name, values| {
        if name.starts_with("blk") && name.ends_with("norm.weight") {
            values
                .iter_mut()
                .enumerate()
                .for_each(|(at, weight)| *weight *= if at % 16 == 3 { 4.0 } else { 0.3 });
        }
    })
}

fn settings(folder: &Folder, mix: &str, method: Method, text: &str) -> Quantization {
    let size = Size::Mix(Mix::named(mix).unwrap());
    let calibration = Some(folder.calibration(text));
    Quantization { size, method: Some(method), calibration, imatrix: None, save_imatrix: None }
}

fn run_on(folder: &Folder, model: &[u8], settings: &Quantization, threads: usize) -> Result<Vec<u8>> {
    let original = folder.model("model.gguf", model);
    let workers = Workers::spawn(threads);
    let result = settings.run(&original, &folder.path("out.gguf"), &workers, &mut |_, _, _| ());
    assert!(folder.get("model.gguf") == model);
    result.map(|_| folder.get("out.gguf"))
}

fn run(folder: &Folder, model: &[u8], settings: &Quantization) -> Result<Vec<u8>> {
    run_on(folder, model, settings, 1)
}

#[test]
fn each_method_beats_rtn_and_best_beats_them_all() {
    let folder = Folder::new();
    let model = model_with_outliers(64, 96);
    let all @ [rtn, imatrix, awq, gptq, best] = Method::ALL.map(|method| {
        let file = run(&folder, &model, &settings(&folder, "Q4_0", method, &byte_text(1))).unwrap();
        let metadata = read_header(&file).unwrap().metadata;
        assert_eq!(metadata.string("minnow.quantize.method"), Ok(Some(method.name())));
        assert_eq!(
            metadata.string("minnow.quantize.source_sha256"),
            Ok(Some(&crate::support::sha256(&model)[..]))
        );
        kl_divergence(&[&file], &[&model], &byte_text(2))
    });
    assert!(imatrix < rtn && awq < imatrix && gptq < imatrix && best < awq.min(gptq), "{all:?}");
}

#[test]
fn every_mix_runs_and_more_bits_lose_less() {
    let folder = Folder::new();
    let model = byte_model(256, 256, TensorType::F16);
    let found = MIXES.map(|mix| {
        let settings = Quantization { calibration: None, ..settings(&folder, mix.name, Method::Rtn, "") };
        let file = run(&folder, &model, &settings).unwrap();
        assert!(
            read_header(&file).unwrap().tensors.iter().any(|tensor| tensor.kind == mix.base_type),
            "{}",
            mix.name
        );
        (mix.name, kl_divergence(&[&file], &[&model], &byte_text(2)))
    });
    let of = |name| found.iter().find(|it| it.0 == name).unwrap().1;
    assert!(["Q8_0", "Q6_K", "Q5_K_M", "Q4_K_S", "Q3_K_M", "Q2_K"].map(of).is_sorted(), "{found:?}");
    assert!(
        ["Q5_0", "Q4_K_M", "Q4_0", "IQ4_NL", "IQ4_XS"].map(of).iter().all(|&kld| kld < of("Q3_K_M")),
        "{found:?}"
    );
}

/// With only three tokens, the first layer's Gram matrices are singular.
#[test]
fn every_architecture_survives_scale_folding_and_refitting() {
    let folder = Folder::new();
    for tiny in all() {
        let [rtn, awq, best] = [Method::Rtn, Method::Awq, Method::Best].map(|method| {
            run(&folder, &tiny.file, &settings(&folder, "Q4_0", method, &text_for(tiny, 1))).unwrap()
        });
        if !tiny.generates() {
            load(&[&best], serde_json::json!({})).unwrap();
            continue;
        }
        let [rtn, awq, best] =
            [rtn, awq, best].map(|file| kl_divergence(&[&file], &[&tiny.file], &text_for(tiny, 2)));
        // Refitting gains less on some of these: GPT-2 keeps a sixth of its loss.
        let share = if tiny.is_from_llama_cpp() { 0.25 } else { 0.1 };
        assert!(awq < 2.0 * rtn && best < share * rtn, "{}: {rtn} {awq} {best}", tiny.name);
    }
}

#[test]
fn the_output_does_not_depend_on_threads_or_on_how_the_text_was_saved() {
    let folder = Folder::new();
    let model = model_with_outliers(64, 96);
    let text = byte_text(1).replace('.', "é\n");
    let clean = run(&folder, &model, &settings(&folder, "Q4_0", Method::Best, &text)).unwrap();
    let windows = settings(&folder, "Q4_0", Method::Best, &format!("\u{feff}{}", text.replace('\n', "\r\n")));
    assert!(run_on(&folder, &model, &windows, 3).unwrap() == clean);
}

#[test]
fn a_saved_importance_matrix_gives_the_same_weights() {
    let folder = Folder::new();
    let model = model_with_outliers(64, 96);
    let base = settings(&folder, "Q4_0", Method::Imatrix, &byte_text(1));
    let path = Some(folder.path("imatrix.gguf"));
    let measured =
        run(&folder, &model, &Quantization { save_imatrix: path.clone(), ..base.clone() }).unwrap();
    let from_file = Quantization { calibration: None, imatrix: path, ..base };
    assert!(kl_divergence(&[&run(&folder, &model, &from_file).unwrap()], &[&measured], &byte_text(2)) < 1e-6);
    assert_refused(run(&folder, &model_with_outliers(128, 96), &from_file), InvalidArgument, "imatrix.gguf");
}

#[test]
fn a_size_budget_is_filled_and_never_exceeded() {
    let folder = Folder::new();
    let model = model_with_outliers(64, 96);
    let base = settings(&folder, "Q4_0", Method::Best, &byte_text(1));
    let within = |model: &[u8], bytes| {
        run(&folder, model, &Quantization { size: Size::MaxBytes(bytes), ..base.clone() })
    };
    let found = [62_000, 75_000, 90_000].map(|bytes| {
        let file = within(&model, bytes).unwrap();
        assert!((bytes - 1500..=bytes).contains(&(file.len() as u64)), "{} of {bytes}", file.len());
        -kl_divergence(&[&file], &[&model], &byte_text(2))
    });
    assert!(found.is_sorted(), "{found:?}");
    assert_refused(within(&model, 20_000), InvalidArgument, "the least is");
    for tiny in all() {
        // Position embeddings are never quantised.
        let has_positions =
            read_header(&tiny.file).unwrap().tensors.iter().any(|it| it.name.starts_with("position"));
        let most = tiny.file.len() / if has_positions { 2 } else { 4 };
        let size = Size::MaxBytes(most as u64);
        let settings = Quantization { size, ..settings(&folder, "Q4_0", Method::Gptq, &text_for(tiny, 1)) };
        let file =
            run(&folder, &tiny.file, &settings).unwrap_or_else(|error| panic!("{}: {error}", tiny.name));
        assert!(file.len() <= most && load(&[&file], serde_json::json!({})).is_ok(), "{}", tiny.name);
    }
}

#[test]
fn bad_input_is_named_and_leaves_nothing_behind() {
    let folder = Folder::new();
    let model = model_with_outliers(64, 96);
    let best = |text: &str| settings(&folder, "Q4_0", Method::Best, text);
    assert_refused(run(&folder, &model, &best("a few words")), InvalidArgument, "needs at least 512");
    assert_refused(run(&folder, &model, &best(" \n")), InvalidArgument, "has no text");
    let no_text = Quantization { calibration: None, ..best("") };
    assert_refused(run(&folder, &model, &no_text), InvalidArgument, "needs --calibration");
    for bad in [f32::NAN, f32::INFINITY, 1e6] {
        let damaged = with_edited_weights(&model, |name, values| {
            values[5] = if name == "blk.1.ffn_up.weight" { bad } else { values[5] }
        });
        assert_refused(run(&folder, &damaged, &best(&byte_text(1))), CorruptModel, "blk.1.ffn_up.weight");
    }
    for input in ["model.gguf", "calibration.txt"] {
        let original = folder.model("model.gguf", &model);
        let result =
            best(&byte_text(1)).run(&original, &folder.path(input), &Workers::spawn(1), &mut |_, _, _| ());
        assert_refused(result, InvalidArgument, "choose another name");
    }
    assert_eq!(folder.names(), ["calibration.txt", "model.gguf"]);
}

#[test]
fn degenerate_calibration_text_and_a_zero_matrix_still_give_a_sound_model() {
    let folder = Folder::new();
    let model = with_edited_weights(&model_with_outliers(64, 96), |name, values| {
        if name == "blk.0.ffn_up.weight" {
            values.fill(0.0);
        }
    });
    let [rtn, best] = [Method::Rtn, Method::Best].map(|method| {
        let file = run(&folder, &model, &settings(&folder, "Q4_0", method, &"e".repeat(1000))).unwrap();
        kl_divergence(&[&file], &[&model], &byte_text(2))
    });
    assert!(best < 3.0 * rtn, "{rtn} {best}");
}
