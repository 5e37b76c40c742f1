//! Importing checkpoints that GPTQ, AWQ, compressed-tensors and bitsandbytes quantised, as matrices in a tiny
//! model.

use std::collections::BTreeMap;

use base64::{Engine, engine::general_purpose::STANDARD};
use half::f16;
use minnow_engine::{
    ErrorCode::*,
    Result,
    format::TensorType::{self, *},
    gguf::read_header,
};
use minnow_toolkit::convert::{convert_with_base, import_summary};
use safetensors::{Dtype, SafeTensors, tensor::TensorView};
use serde_json::{Value, json};

use super::{Folder, quantize::values};
use crate::{
    architectures::{checkpoint, config, records, tensors},
    support::{assert_close, assert_refused, recorded, sha256},
};

type Packed = BTreeMap<String, (Dtype, Vec<usize>, Vec<u8>)>;

/// The packed matrices are one shard, and the rest another. `change` may alter them and their settings.
fn import(
    record: &Value,
    kind: Option<TensorType>,
    change: impl FnOnce(&mut Value, &mut Packed),
) -> Result<Vec<u8>> {
    let bytes = STANDARD.decode(record["safetensors"].as_str().unwrap()).unwrap();
    let own =
        |(name, view): (String, TensorView)| (name, (view.dtype(), view.shape().into(), view.data().into()));
    let mut packed: Packed =
        SafeTensors::deserialize(&bytes).unwrap().tensors().into_iter().map(own).collect();
    let (names, values) = tensors(&records()["models"]["llama-3.2"]["tensors"]);
    let is_plain =
        |name: &str| !packed.keys().any(|key| key.starts_with(name.strip_suffix("weight").unwrap()));
    let (names, values): (Vec<_>, Vec<_>) =
        names.into_iter().zip(values).filter(|(name, _)| is_plain(name)).unzip();
    let folder = Folder::new();
    let mut config = config("llama-3.2");
    config["quantization_config"] = record["settings"].clone();
    change(&mut config["quantization_config"], &mut packed);
    let views = packed
        .iter()
        .map(|(name, (dtype, shape, bytes))| (name, TensorView::new(*dtype, shape.clone(), bytes).unwrap()));
    folder.put("packed", safetensors::serialize(views, None).unwrap());
    folder.put("plain", checkpoint(&names, &values));
    folder.put(
        "model.safetensors.index.json",
        json!({ "weight_map": { "a": "packed", "b": "plain" } }).to_string(),
    );
    folder.put("config.json", config.to_string());
    folder.put("tokenizer.json", records()["tokenizer"].to_string());
    convert_with_base(folder.0.path().to_str().unwrap(), None, &folder.path("out"), kind, &mut |_, _, _| ())?;
    Ok(folder.get("out"))
}

#[test]
fn each_format_gives_its_librarys_weights_and_takes_the_smallest_exact_type() {
    let records = recorded("imports.json")["imports"].clone();
    let expected = [
        ("gptq", Some(Q4_0)),
        ("gptq-asymmetric", Some(Q5_0)),
        ("gptq-v2-2-bit", Some(Q4_0)),
        ("gptq-3-bit", Some(Q4_0)),
        ("gptq-8-bit", Some(Q8_0)),
        ("gptq-act-order", None),
        ("awq", Some(Q5_0)),
        ("compressed", Some(Q4_0)),
        ("compressed-asymmetric", Some(Q5_0)),
        ("compressed-8-bit", Some(Q8_0)),
        ("nf4-double", None),
        ("fp4", None),
    ];
    assert_eq!(records.as_object().unwrap().len(), expected.len());
    for (name, exact_type) in expected {
        let [wide, small] = [Some(F32), None].map(|kind| import(&records[name], kind, |_, _| ()).unwrap());
        let header = read_header(&small).unwrap();
        let mut sums = [0.0; 2];
        for (tensor, digest) in records[name]["sha256"].as_object().unwrap() {
            let exact = values(&wide, tensor);
            let stored = values(&small, tensor);
            let halves = exact.iter().flat_map(|&x| (f16::from_f32(x) + f16::ZERO).to_le_bytes());
            assert_eq!(sha256(Vec::from_iter(halves)), *digest, "{name}, {tensor}");
            let kind = header.tensors.iter().find(|it| it.name == *tensor).unwrap().kind;
            assert_eq!((kind, exact == stored), (exact_type.unwrap_or(Q8_0), exact_type.is_some()), "{name}");
            for (&exact, &stored) in exact.iter().zip(&stored) {
                sums = [sums[0] + f64::from(exact - stored).powi(2), sums[1] + f64::from(exact).powi(2)];
            }
        }
        let summary = import_summary(&header).unwrap();
        let error = (sums[0] / sums[1]).sqrt();
        assert_close(summary["addedError"].as_f64().unwrap(), error, 1e-6, name);
        assert!(
            error < 0.01 && summary["exactMatrices"] == 2 * u32::from(exact_type.is_some()),
            "{name}: {summary}"
        );
    }
}

#[test]
fn a_type_that_is_too_small_reports_its_error() {
    let file =
        import(&recorded("imports.json")["imports"]["compressed-8-bit"], Some(Q4_0), |_, _| ()).unwrap();
    assert_close(
        import_summary(&read_header(&file).unwrap()).unwrap()["addedError"].as_f64().unwrap(),
        0.07,
        0.03,
        "Q4_0",
    );
}

#[test]
fn a_layout_that_would_be_misread_is_refused() {
    let records = recorded("imports.json")["imports"].clone();
    for (name, key, value, cause) in [
        ("gptq", "checkpoint_format", json!("marlin"), "marlin"),
        ("gptq", "quant_method", json!("hqq"), "hqq"),
        ("awq", "version", json!("GEMV"), "gemv"),
        ("compressed", "format", json!("float-quantized"), "float-quantized"),
        ("compressed", "transform_config", json!({ "config_groups": {} }), "rotated"),
        ("fp4", "load_in_8bit", json!(true), "8-bit"),
    ] {
        assert_refused(
            import(&records[name], None, |settings, _| settings[key] = value),
            UnsupportedModel,
            cause,
        );
    }
    assert_refused(
        import(&records["awq"], None, |settings, _| *settings = Value::Null),
        UnsupportedModel,
        "quantised",
    );
}

#[test]
fn a_part_of_the_wrong_size_is_refused_and_no_contents_cause_a_panic() {
    for record in recorded("imports.json")["imports"].as_object().unwrap().values() {
        let mut names = Vec::new();
        import(record, None, |_, packed| {
            names.extend(packed.keys().filter(|it| it.contains("down")).cloned())
        })
        .unwrap();
        for name in names {
            let shortened = import(record, None, |_, packed| {
                let (dtype, shape, bytes) = packed.get_mut(&name).unwrap();
                shape[0] /= 2;
                bytes.truncate(shape.iter().product::<usize>() * dtype.bitsize() / 8);
            });
            assert!(shortened.is_err_and(|error| error.code == CorruptModel), "{name}");
            for byte in [0, 0x7f, 0xff] {
                drop(import(record, None, |_, packed| packed.get_mut(&name).unwrap().2.fill(byte)));
            }
        }
    }
}
