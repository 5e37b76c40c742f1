use minnow_engine::{ErrorCode::*, Result, format::TensorType, gguf::read_header};
use minnow_toolkit::{
    math::Workers,
    prune::Kind::{self, *},
    recover::Recovery,
};
use serde_json::Value;

use super::{Folder, babble, byte_model, divergence, prose, prune::prune, quantize::changed, random_text};
use crate::{architectures::all, support::assert_refused};

fn recover_on(threads: usize, pruned: &[u8], teacher: &[u8], text: &str) -> Result<(Vec<u8>, Value)> {
    let folder = Folder::new();
    let recovery =
        Recovery { teacher: folder.model("teacher.gguf", teacher), calibration: folder.calibration(text) };
    let (pruned, workers) = (folder.model("pruned.gguf", pruned), Workers::spawn(threads));
    let result = recovery.run(&pruned, &folder.path("out.gguf"), &workers, &mut |_, _, _| ());
    assert_eq!(folder.names().len(), 3 + usize::from(result.is_ok()));
    result.map(|result| (folder.get("out.gguf"), result))
}

fn recover(pruned: &[u8], teacher: &[u8], text: &str) -> Result<(Vec<u8>, Value)> {
    recover_on(1, pruned, teacher, text)
}

fn pruned(model: &[u8], kind: Kind, text: &str) -> Vec<u8> {
    prune(model, 0.15, &[kind], text).unwrap().0
}

/// Spoils a matrix before the narrowed blocks' non-linear step, where only training can mend it.
fn spoilt(model: &[u8], kind: Kind) -> Vec<u8> {
    let names: &[_] = if kind == Heads { &["attn_q.weight", "attn_qkv.weight"] } else { &["ffn_up.weight"] };
    changed(model, |name, values| {
        if names.iter().any(|end| name.ends_with(end)) {
            values.iter_mut().step_by(3).for_each(|value| *value *= 0.3);
        }
    })
}

#[test]
fn training_mends_what_least_squares_cannot() {
    let model = byte_model(64, 96, TensorType::F32);
    let [seen, unseen] = [1, 2].map(|seed| random_text(&String::from_iter('!'..='~'), 60_000, seed));
    for kind in [Channels, Heads] {
        let whole = pruned(&model, kind, &seen);
        let start = spoilt(&whole, kind);
        let (file, result) = recover(&start, &model, &seen).unwrap();
        let [best, before, after] =
            [&whole, &start, &file].map(|file| divergence(&[file], &[&model], &unseen));
        assert!(after - best < 0.5 * (before - best), "{kind:?}: {best} {before} {after}");
        let [first, last] = ["first", "last"].map(|key| result["divergence"][key].as_f64().unwrap());
        assert!(last < first && (0.5..2.0).contains(&(first / before)), "{kind:?}: {result}");
    }
}

#[test]
fn the_held_out_text_is_the_end_which_pruning_does_not_sample() {
    let model = byte_model(64, 96, TensorType::F32);
    let start = pruned(&model, Channels, &prose(1));
    let [body, other_body] = [1, 2].map(|seed| random_text("abcdefgh", 20_000, seed));
    let [end, other_end] = [3, 4].map(|seed| random_text("abcdefgh", 4_000, seed));
    let [base, new_body, new_end] =
        [(&body, &end), (&other_body, &end), (&body, &other_end)].map(|(body, end)| {
            recover(&start, &model, &format!("{body}{end}")).unwrap().1["divergence"]["first"].clone()
        });
    assert!(base == new_body && base != new_end, "{base} {new_body} {new_end}");
}

#[test]
fn every_architecture_that_can_be_narrowed_is_recovered() {
    let (text, mut count) = (random_text("ab", 12_000, 3), 0);
    for (tiny, kind) in all().iter().flat_map(|tiny| [(tiny, Channels), (tiny, Heads)]) {
        let Ok((start, _)) = prune(&tiny.file, 0.05, &[kind], &babble(1)) else { continue };
        let start = spoilt(&start, kind);
        let (file, result) = recover(&start, &tiny.file, &text).unwrap();
        let shapes = |file| {
            Vec::from_iter(read_header(file).unwrap().tensors.into_iter().map(|it| (it.kind, it.shape)))
        };
        assert_eq!(shapes(&file), shapes(&start));
        if tiny.name == "bert" {
            assert!(result["divergence"].is_null());
            continue;
        }
        let [before, after] = [&start, &file].map(|file| divergence(&[file], &[&tiny.file], &babble(2)));
        assert!(after < 0.8 * before, "{} {kind:?}: {before} {after}", tiny.name);
        count += 1;
    }
    assert!(count > all().len());
}

#[test]
fn a_quantised_pair_keeps_its_types_and_threads_change_nothing() {
    let model = byte_model(64, 96, TensorType::Q8_0);
    let start = pruned(&model, Channels, &prose(1));
    let [one, two] = [1, 2].map(|threads| recover_on(threads, &start, &model, &prose(1)).unwrap().0);
    assert!(one == two && one != start);
    let kinds = |file| Vec::from_iter(read_header(file).unwrap().tensors.iter().map(|it| it.kind));
    assert_eq!(kinds(&one), kinds(&start));
}

#[test]
fn a_result_that_is_worse_is_reported() {
    let model = byte_model(64, 96, TensorType::F32);
    let [much, little] = [(60_000, 1), (9_000, 2)]
        .map(|(length, seed)| random_text(&String::from_iter('!'..='~'), length, seed));
    let good = recover(&pruned(&model, Channels, &much), &model, &much).unwrap();
    let worse = recover(&good.0, &model, &little).unwrap();
    assert_eq!([good, worse].map(|(_, result)| result["notes"].to_string().contains("rose")), [false, true]);
}

#[test]
fn a_teacher_that_it_was_not_cut_from_is_refused() {
    let model = byte_model(64, 96, TensorType::F32);
    let [narrow, shallow] = [Channels, Layers].map(|kind| pruned(&model, kind, &prose(1)));
    let stranger = changed(&model, |name, values| values[0] += f32::from(name.contains("token_embd")));
    let damaged = changed(&model, |name, values| values[0] /= f32::from(!name.contains("1.ffn_up")));
    for (pruned, teacher, code, cause) in [
        (&shallow, &model, InvalidArgument, "they have 1 and 2 layers"),
        (&narrow, &stranger, InvalidArgument, "not pruned from that file"),
        (&narrow, &byte_model(64, 96, TensorType::Q8_0), InvalidArgument, "not pruned from that file"),
        (&narrow, &byte_model(128, 96, TensorType::F32), InvalidArgument, "not pruned from that file"),
        (&model, &narrow, InvalidArgument, "give the pruned model first"),
        (&model, &model, InvalidArgument, "no smaller"),
        (&narrow, &damaged, CorruptModel, "blk.1.ffn_up.weight"),
    ] {
        assert_refused(recover(pruned, teacher, &prose(1)), code, cause);
    }
    assert_refused(recover(&narrow, &model, "short"), InvalidArgument, "calibration needs at least");
}
