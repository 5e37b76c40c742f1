//! A trained model against results recorded from llama.cpp. Comparing back ends with each other cannot find a
//! wrong plan, because they all run the same one.

use std::fs;

use minnow_engine::{
    format::TensorType,
    gguf::{TensorInfo, read_header},
    reference::Reference,
};
use minnow_native::system::now_ms;
use minnow_runtime::{Devices, LoadOptions, Loader, Model};
use minnow_toolkit::eval::evaluate;
use serde_json::{Value, json};

use crate::support::{assemble, assert_close, data, generate, load, load_weights, recorded, tensor_bytes};

fn stories() -> Vec<u8> {
    fs::read(data("gguf/stories260K.gguf")).unwrap()
}

/// Applies the RoPE scaling variant that the recording script applied.
fn variant(file: &[u8], name: &str) -> Vec<u8> {
    let original = read_header(file).unwrap();
    let mut header = original.clone();
    match name {
        "linear" => {
            header.metadata.set("llama.rope.scaling.type", "linear");
            header.metadata.set("llama.rope.scaling.factor", 2.0);
        }
        "divisors" => header
            .tensors
            .push(TensorInfo::new("rope_freqs.weight".into(), vec![4], TensorType::F32).unwrap()),
        _ => {}
    }
    assemble(header, |name| match name {
        "rope_freqs.weight" => [1f32, 1.5, 4.0, 8.0].map(f32::to_le_bytes).concat(),
        _ => tensor_bytes(file, &original, name).to_vec(),
    })
}

#[test]
#[cfg_attr(lacks_data, ignore = "it needs the public test data")]
fn the_reference_and_the_cpu_give_llama_cpps_distribution() {
    let file = stories();
    let recorded = &recorded("llama.json")["stories"];
    for (name, expected) in recorded["top"].as_object().unwrap() {
        let file = variant(&file, name);
        let options = LoadOptions::default();
        let reference = Loader::load_slices(
            &[&file],
            options.clone(),
            Devices::cpu_only(Box::new(|plan| Ok(Box::new(Reference::new(plan)?)))),
            |_| (),
        );
        for mut model in
            [Model::new(reference.unwrap(), &options, now_ms), load(&[&file], Value::Null).unwrap()]
        {
            let reply = generate(
                &mut model,
                json!({ "prompt": recorded["prompt"] }),
                json!({ "maxTokens": 1, "logprobs": 20 }),
            )
            .unwrap();
            assert_eq!(reply.prompt_tokens, recorded["promptTokens"]);
            let top = &reply.logprobs.unwrap()[0].top;
            for (token, logprob) in expected.as_object().unwrap() {
                let found = top.iter().find(|entry| entry.0.to_string() == *token).unwrap().1;
                assert_close(found.into(), logprob.as_f64().unwrap(), 0.02, (name, token));
            }
        }
    }
}

#[test]
#[cfg_attr(lacks_data, ignore = "it needs the public test data")]
fn perplexity_with_a_bos_is_llama_cpps() {
    let file = stories();
    let text = data("text/wiki.test.raw");
    let options = LoadOptions { context_length: Some(128), ..LoadOptions::default() };
    let [mut model, mut same] = [(); 2].map(|()| load_weights(&[&file], &options).unwrap());
    let scores = evaluate(
        &mut model,
        Some(&mut same),
        &fs::read_to_string(text).unwrap()[..20_000],
        16,
        &mut |_, _, _| (),
    )
    .unwrap();
    let expected = recorded("llama.json")["stories"]["perplexity"].as_f64().unwrap();
    assert_close(scores.perplexity, expected, 0.01 * expected, "perplexity");
    let comparison = scores.comparison.unwrap();
    assert_eq!(
        (comparison.kld, comparison.same_top, comparison.baseline_perplexity),
        (0.0, 1.0, scores.perplexity)
    );
}
