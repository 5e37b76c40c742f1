//! Requests with images: their prompts, the caches, and encoding between batches.

use minnow_engine::{
    ErrorCode::{ContextOverflow, InvalidArgument, Template, UnsupportedModel},
    Result,
    random::Random,
    scheduler::is_media_token,
    vision::{Picture, Piece},
};
use minnow_native::{pictures::request_with_pictures, session::finish_kv_transfer};
use minnow_runtime::{
    Devices, Event, Host, LoadOptions, Loader, Model, ProjectorLoader, Reply, Request, ScoreKind,
    ScoreRequest,
};
use serde_json::{Value, json};

use super::{assert_same, kv_store::MemoryFile};
use crate::{
    architectures::vision::{Pair, pairs},
    support::{assert_refused, cpu, load, tiny_file},
};

/// As in SmolVLM's first template, content that is a string comes out empty.
const PARTS_ONLY: &str = "{% for m in messages %}{{ m.role }}:{% for part in m.content %}\
    {% if part.type == 'image' %}<image>{% elif part.type == 'text' %}{{ part.text }}{% endif %}\
    {% endfor %};{% endfor %}";

fn open(model: &[u8], projector: &[u8], mut options: Value) -> Model {
    options["chatTemplate"] = options["chatTemplate"].as_str().unwrap_or(PARTS_ONLY).into();
    let options = LoadOptions::from_json(&options).unwrap();
    let devices = || Devices::cpu_only(cpu(1));
    let host = Host { has_projector: true, ..Host::default() };
    let loader = Loader::new(vec![model.len() as u64], options.clone(), devices(), host).unwrap();
    let mut model = Model::new(loader.feed_slices(&[model], |_| ()).unwrap(), &options, || 0.0);
    let mut loader = ProjectorLoader::new(projector.len() as u64, &model.loaded, options, devices()).unwrap();
    loader.feed_slice(projector, |_| ()).unwrap();
    loader.finish(&mut model).unwrap();
    model
}

fn smolvlm() -> &'static Pair {
    pairs().iter().find(|pair| pair.name == "smolvlm").unwrap()
}

/// A model that can spell any text, with SmolVLM's projector.
fn open_tiny(options: Value) -> Model {
    open(&tiny_file(), &smolvlm().projector, options)
}

/// One tile of noise between brackets.
fn picture(model: &Model, seed: u64) -> Picture {
    let mut random = Random::new(seed);
    let rgba: Vec<_> = (0..4 * 48 * 32).map(|_| random.below(256) as u8).collect();
    let prepared = minnow_image::prepare(&rgba, 48, 32, &model.preprocessing(Some(16)).unwrap()).unwrap();
    let tile = prepared.pieces.into_iter().rfind(|piece| matches!(piece, Piece::Tile(_))).unwrap();
    let marker = |text: &str| Piece::Marker(text.into());
    Picture { placeholder: "<image>".into(), pieces: vec![marker("["), tile, marker("]")] }
}

/// A number among the parts stands for that picture.
fn user(parts: Value) -> Value {
    let part = |part: &Value| match part {
        Value::String(_) => json!({ "type": "text", "text": part }),
        _ => json!({ "type": "image", "picture": part }),
    };
    json!({ "role": "user", "content": parts.as_array().unwrap().iter().map(part).collect::<Value>() })
}

fn request(model: &Model, messages: &[Value], changes: Value) -> Request {
    let mut options = json!({ "temperature": 0, "maxTokens": 4, "ignoreEos": true, "logprobs": 0 });
    options.as_object_mut().unwrap().extend(changes.as_object().cloned().unwrap_or_default());
    let pictures = (0..3).map(|seed| picture(model, seed)).collect();
    Request { pictures, ..Request::from_json(&json!(messages), &options, 0).unwrap() }
}

fn ask(model: &mut Model, messages: &[Value], changes: Value) -> Result<Reply> {
    model.generate(0, request(model, messages, changes), |_| Ok(()))
}

/// The prompt as text with no spaces, and with a `#` for each tile.
fn spelled(model: &Model, messages: &[Value], options: Value) -> String {
    let tokens = model.prompt(&request(model, messages, options)).unwrap();
    let spell = |run: &[u32]| match is_media_token(run[0]) {
        true => "#".into(),
        false => model.loaded.tokenizer.decode(run).unwrap().replace([' ', '▁'], "").replace("<s>", ""),
    };
    tokens.chunk_by(|&a, &b| is_media_token(a) == is_media_token(b)).map(spell).collect()
}

fn logprob(reply: &Reply) -> f32 {
    reply.logprobs.as_ref().unwrap()[0].logprob
}

#[test]
fn only_the_templates_placeholders_become_pictures() {
    let model = open_tiny(json!({}));
    let messages =
        [user(json!(["<image>é", 0, "b", "c", 0])), json!({ "role": "assistant", "content": "d" })];
    assert_eq!(spelled(&model, &messages, Value::Null), "user:<image>é[#]b\nc[#];assistant:d;");
    let tools = json!({ "tools": [{ "name": "look" }], "ignoreEos": false });
    let call = json!({ "role": "assistant", "toolCalls": [{ "id": "1", "name": "look" }] });
    let with_tools = spelled(&model, &[user(json!(["a", 0, "b"])), call], tools);
    assert!(with_tools.contains("</tool_call>\n\na[#]b;assistant:<tool_call>"), "{with_tools}");

    let no_system = format!("{{{{ raise_exception('no') if messages[0].role == 'system' }}}}{PARTS_ONLY}");
    let model = open_tiny(json!({ "chatTemplate": no_system }));
    let messages =
        [json!({ "role": "system", "content": "s" }), user(json!(["a", 0])), user(json!([1, "b"]))];
    assert_eq!(spelled(&model, &messages, Value::Null), "user:s\n\na[#]\n\n[#]b;");
}

#[test]
fn pictures_get_their_own_replies_whatever_is_cached_batched_or_drafted() {
    for Pair { name, model, projector, .. } in pairs() {
        let text = "a b ".repeat(12);
        let questions =
            [json!([0, text]), json!([1, text]), json!([0, text, 1, 0, "a"])].map(|it| [user(it)]);
        let mut alone = open(model, projector, json!({}));
        let options = json!({ "repeatPenalty": 1.2, "cachePrompt": false });
        let expected =
            questions.each_ref().map(|question| ask(&mut alone, question, options.clone()).unwrap());
        assert_ne!(logprob(&expected[0]), logprob(&expected[1]), "{name}");
        assert_eq!(alone.encoded_tiles(), 5, "{name}");

        let mut model = open(model, projector, json!({ "draft": "lookup" }));
        for round in 0..2 {
            for (id, question) in (0..).zip(&questions) {
                model.start(id, request(&model, question, json!({ "repeatPenalty": 1.2 }))).unwrap();
            }
            while !model.is_idle() {
                for event in model.step() {
                    if let Event::Done(id, reply) = event {
                        assert_same(
                            &reply.unwrap(),
                            &expected[id as usize],
                            None,
                            &format!("{name} {round} {id}"),
                        );
                    }
                }
            }
            assert_eq!(model.encoded_tiles(), 2, "{name}");
        }
    }
}

#[test]
fn a_stream_flows_while_a_tile_is_encoded_and_an_abort_gets_in() {
    let mut model = open_tiny(json!({}));
    let expected = ask(&mut model, &[user(json!([1]))], json!({ "cachePrompt": false })).unwrap();
    model.start(1, request(&model, &[user(json!(["Hi"]))], json!({ "maxTokens": 100 }))).unwrap();
    model.start(2, request(&model, &[user(json!([0]))], Value::Null)).unwrap();
    // The first step admits both, and the second runs the first of the encoder's two stages.
    for _ in 0..2 {
        assert!(matches!(model.step()[..], [Event::Token(1, _)]));
    }
    model.cancel(1);
    model.cancel(2);
    assert!(model.is_idle() && model.encoded_tiles() == 1);
    assert_same(
        &ask(&mut model, &[user(json!([1]))], Value::Null).unwrap(),
        &expected,
        None,
        "after an abort",
    );
}

#[test]
fn a_saved_cache_spares_its_picture_only_with_the_same_projector() {
    let mut history = vec![user(json!([0, "a long enough question, to fill the picture's last page"]))];
    history.push(json!({ "role": "assistant", "content": "Yes" }));
    let mut first = open_tiny(json!({}));
    ask(&mut first, &history, Value::Null).unwrap();
    let file = MemoryFile::default();
    first.start_saving(0, &request(&first, &history, Value::Null), Box::new(file.clone())).unwrap();
    finish_kv_transfer(&mut first).unwrap();
    history.push(user(json!(["More"])));
    let expected = ask(&mut first, &history, json!({ "cachePrompt": false })).unwrap();

    let mut same = open_tiny(json!({}));
    let restored = file.restore(&mut same);
    let reply = ask(&mut same, &history, Value::Null).unwrap();
    assert_same(&reply, &expected, None, "restored");
    assert_eq!((reply.cached_tokens, same.encoded_tiles()), (restored, 0));

    let mut projector = smolvlm().projector.clone();
    let weight = projector.len() - 64;
    projector[weight] ^= 1;
    let mut other = open(&tiny_file(), &projector, json!({}));
    file.restore(&mut other);
    ask(&mut other, &history, Value::Null).unwrap();
    assert_eq!(other.encoded_tiles(), 1);
}

#[test]
fn a_dropped_turns_picture_is_not_encoded() {
    let mut model = open_tiny(json!({ "contextLength": 128 }));
    let reply = json!({ "role": "assistant", "content": "x".repeat(100) });
    let history = [user(json!([0])), reply, user(json!([1]))];
    assert_refused(ask(&mut model, &history, Value::Null), ContextOverflow, "no room");
    let found = ask(&mut model, &history, json!({ "overflow": "drop-oldest" })).unwrap();
    assert_eq!((found.dropped_messages, model.encoded_tiles()), (2, 1));
    assert_same(&found, &ask(&mut model, &history[2..], Value::Null).unwrap(), None, "dropped");
}

#[test]
fn what_cannot_be_shown_is_refused() {
    let mut model = open_tiny(json!({}));
    let question = [user(json!([0]))];
    let mut text_only = load(&[&tiny_file()], json!({})).unwrap();
    assert_refused(
        text_only.start(0, request(&model, &question, Value::Null)),
        UnsupportedModel,
        "projector",
    );
    let mut blind = open_tiny(json!({ "chatTemplate": "{{ messages[0].role }}" }));
    assert_refused(ask(&mut blind, &question, Value::Null), Template, "did not write <image>");
    assert_refused(ask(&mut model, &[user(json!([3]))], Value::Null), InvalidArgument, "has no image");
    let scoring = ScoreRequest::from_json(ScoreKind::Score, &json!(question), &json!(["a"]), &Value::Null);
    assert_refused(scoring, InvalidArgument, "no images");
    for (role, part, cause) in [
        ("user", json!({ "type": "image", "image": "https://pictures.example/a.png" }), "no URL"),
        ("user", json!({ "type": "image", "image": "picture:0" }), "data: URL"),
        ("user", json!({ "type": "image", "image": "data:image/png;base64,AAAA" }), "cannot decode"),
        ("user", json!({ "type": "image" }), "needs an image"),
        ("user", json!({ "type": "audio" }), "type must be"),
        ("system", json!({ "type": "image", "picture": 0 }), "only a user's"),
    ] {
        let input = json!([{ "role": role, "content": [part] }]);
        assert_refused(request_with_pictures(&model, &input, &Value::Null, 0), InvalidArgument, cause);
    }
}
