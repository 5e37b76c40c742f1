//! Completion in an editor: token healing, fill in the middle, and cutting a prompt to fit.

use minnow_engine::{
    ErrorCode::*,
    Token,
    arch::synthetic,
    generation::{Generation, GenerationConfig, TokenHealing},
    gguf::{Array, ValueType},
    random::Random,
    tokenizer::{TokenKind, Tokenizer},
};
use minnow_runtime::{Model, Request};
use serde_json::{Value, json};

use super::{prefix, render, say};
use crate::{
    support::{assert_refused, generate, load, tiny_file, tiny_header},
    tokenizers::tokenizer,
    vocabularies::with_added_tokens,
};

const FIM: [&str; 3] = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"];
/// The last of the tiny model's tokens are those of `FIM`, and before them comes "ab".
const AB: Token = 296;

fn code_model(context: usize) -> Model {
    let mut header = tiny_header();
    let texts = header.metadata.array("tokenizer.ggml.tokens", ValueType::String).unwrap().unwrap();
    let texts = texts.items().take(AB as usize).chain(["ab"].into_iter().chain(FIM).map(str::as_bytes));
    let texts = Array::of_strings(texts.map(<[u8]>::to_vec));
    header.metadata.set("tokenizer.ggml.tokens", texts);
    header.metadata.set("tokenizer.ggml.add_space_prefix", false);
    load(&[&synthetic::file(header, 1).unwrap()], json!({ "contextLength": context })).unwrap()
}

fn bytes(text: &str) -> Vec<Token> {
    text.bytes().map(|byte| 3 + Token::from(byte)).collect()
}

#[test]
#[cfg_attr(lacks_data, ignore = "it needs the public test data")]
fn a_healed_reply_spells_the_removed_text_and_can_have_the_tokens_of_the_whole_word() {
    let mut random = Random::new(1);
    for name in ["gpt-2", "llama-spm"] {
        let tokenizer = tokenizer(name);
        let whole = tokenizer.encode("George Washington", false);
        let prompt = tokenizer.encode("George Washingt", false);
        let healing = TokenHealing::new(tokenizer, &prompt).unwrap();
        assert_eq!(prompt[..prompt.len() - healing.removed_tokens], whole[..whole.len() - 1], "{name}");

        let text = "if x:\n    url = 'https://a.io' # 小魚 🐟 unbelievably";
        for (end, _) in text.char_indices().skip(1) {
            let mut tokens = tokenizer.encode(&text[..end], false);
            let Some(healing) = TokenHealing::new(tokenizer, &tokens) else { continue };
            tokens.truncate(tokens.len() - healing.removed_tokens);
            let mut settings =
                GenerationConfig { max_tokens: Some(1), ignore_eos: true, ..Default::default() };
            settings.sampling.temperature = 0.0;
            let mut generation = Generation::new(settings, tokenizer, &tokens, 99, true);
            generation.heal(healing, 99);
            let mut logits = || Vec::from_iter((0..tokenizer.len()).map(|_| random.uniform() as f32));
            while generation.advance(&mut logits(), tokenizer).unwrap().is_none() {}
            assert!(generation.constraint.is_none());
            assert_eq!(generation.tokens.len(), generation.healing.prompt_tokens + 1);
            let spelled = tokenizer.decode(&[tokens, generation.tokens].concat()).unwrap();
            // The reply holds back a character that its last token leaves unfinished.
            let expected = format!("{}{}", &text[..end], generation.text);
            assert_eq!(spelled.trim_end_matches('\u{fffd}'), expected.trim_end_matches('\u{fffd}'), "{name}");
        }
    }
}

#[test]
fn token_healing_gives_only_new_text_for_each_kind_of_input() {
    let mut model = code_model(64);
    let x = bytes("x")[0];
    let mut ask = |input: &Value, favourite: Token, heals: bool| {
        let bias = json!({ favourite.to_string(): 99, bytes("a")[0].to_string(): 50 });
        let options = json!({ "tokenHealing": heals, "maxTokens": 2, "logprobs": 0, "logitBias": bias });
        let reply = generate(&mut model, input.clone(), options).unwrap();
        assert_eq!((&reply.tokens[..], reply.logprobs.unwrap().len()), (&[favourite; 2][..], 2));
        (reply.text, reply.prompt_tokens)
    };
    let inputs = [
        json!({ "prompt": "ca" }),
        json!({ "tokens": bytes("a") }),
        json!({ "prompt": "ca", "suffix": "d" }),
        json!([say("user", "Hi"), prefix("ca")]),
    ];
    for input in &inputs {
        assert_eq!([true, false].map(|heals| ask(input, AB, heals).0), ["bab", "abab"], "{input}");
        assert_eq!(ask(input, x, true).0, "xx", "{input}");
    }
    assert_eq!(ask(&inputs[0], x, true), ask(&inputs[0], x, false));
    let options = json!({ "tokenHealing": true, "regex": "a" });
    assert_refused(generate(&mut model, inputs[0].clone(), options), InvalidArgument, "tokenHealing");
    let full = json!({ "prompt": "a".repeat(62) });
    let options = json!({ "tokenHealing": true, "logitBias": { AB.to_string(): -99 }, "ignoreEos": true });
    let reply = generate(&mut model, full, options).unwrap();
    assert_eq!((reply.prompt_tokens, reply.tokens.len()), (63, 1));
}

#[test]
#[cfg_attr(lacks_data, ignore = "it needs the public test data")]
fn published_vocabularies_have_their_fim_tokens() {
    let texts = |name| {
        let tokenizer = tokenizer(name);
        tokenizer.fim.map(|fim| tokenizer.decode(&[fim.prefix, fim.suffix, fim.middle]).unwrap())
    };
    assert_eq!(texts("starcoder").unwrap(), "<fim_prefix><fim_suffix><fim_middle>");
    assert_eq!(["gpt-2", "llama-bpe", "llama-spm"].map(texts), [None, None, None]);
}

#[test]
fn the_metadata_may_name_fim_tokens_and_a_document_cannot_spell_one() {
    let mut metadata = with_added_tokens("llama3", &["<a>", FIM[0], FIM[1], FIM[2]], TokenKind::UserDefined);
    let tokenizer = Tokenizer::new(&metadata).unwrap();
    let fim = tokenizer.fim.unwrap();
    assert!(!tokenizer.encode(FIM[2], false).contains(&fim.middle));
    metadata.set("tokenizer.ggml.fim_mid_token_id", fim.prefix - 1);
    assert_eq!(Tokenizer::new(&metadata).unwrap().fim.unwrap().middle, fim.prefix - 1);

    let model = code_model(64);
    let input = json!({ "prompt": "c</s>", "suffix": FIM[2] });
    let expected = [vec![1, AB + 1], bytes("c</s>"), vec![AB + 2], bytes(FIM[2]), vec![AB + 3]].concat();
    assert_eq!(model.prompt(&Request::from_json(&input, &Value::Null, 0).unwrap()).unwrap(), expected);
    let text = render(&model, &json!({ "prompt": "c", "suffix": "d" }), &Value::Null).unwrap();
    assert_eq!(text, "<|fim_prefix|>c<|fim_suffix|>d<|fim_middle|>");
    assert_refused(
        render(&model, &json!({ "suffix": "d" }), &Value::Null),
        InvalidArgument,
        "needs a prompt",
    );
    let mut plain = load(&[&tiny_file()], Value::Null).unwrap();
    assert_refused(generate(&mut plain, input, Value::Null), UnsupportedModel, "fill in the middle");
}

#[test]
fn a_raw_prompt_loses_the_text_furthest_from_the_reply() {
    let mut model = code_model(200);
    let options = json!({ "maxTokens": 8, "temperature": 0, "ignoreEos": true, "logprobs": 1 });
    let mut cutting = options.clone();
    cutting["overflow"] = "drop-oldest".into();
    let document: String = (0..200).map(|number| format!("{number}é,")).collect();
    assert_refused(
        generate(&mut model, json!({ "prompt": document }), options.clone()),
        ContextOverflow,
        "200",
    );

    let mut cache_misses = 0;
    for (end, _) in document.char_indices().skip(300).take(40) {
        let reply = generate(&mut model, json!({ "prompt": document[..end] }), cutting.clone()).unwrap();
        assert!((168..=192).contains(&reply.prompt_tokens), "{}", reply.prompt_tokens);
        cache_misses += usize::from(reply.cached_tokens == 0);
        // Slicing checks that no character was cut.
        let kept = json!({ "prompt": document[reply.dropped_tokens..end] });
        assert_eq!(generate(&mut model, kept, options.clone()).unwrap().logprobs, reply.logprobs);
    }
    assert!(cache_misses <= 4, "{cache_misses}");

    let [c, d] = ["c", "d"].map(|letter| letter.repeat(1000));
    let cases = [(&c[..], &d[..], [133, 47]), ("c", &d, [1, 187]), (&c, "d", [172, 1]), ("c", "d", [1, 1])];
    for (prompt, suffix, kept) in cases {
        let reply =
            generate(&mut model, json!({ "prompt": prompt, "suffix": suffix }), cutting.clone()).unwrap();
        let same = json!({ "prompt": c[..kept[0]], "suffix": d[..kept[1]] });
        assert_eq!(reply.dropped_tokens, prompt.len() + suffix.len() - kept[0] - kept[1]);
        assert_eq!(generate(&mut model, same, options.clone()).unwrap().logprobs, reply.logprobs);
    }
    let huge = json!({ "prompt": "é".repeat(600_000) });
    assert_eq!(generate(&mut model, huge, cutting).unwrap().tokens.len(), 8);
}
