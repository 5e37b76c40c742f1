//! A tiny Whisper whose decoder says what a test tells it to.

use std::{
    cell::RefCell,
    rc::Rc,
    task::{Poll, Waker},
};

use minnow_engine::{
    Result, Token,
    backend::Backend,
    batch::Batch,
    ensure,
    format::TensorType,
    gguf::{Array, Header, Metadata, TensorInfo},
    tokenizer::TokenKind,
    weights::WeightId,
};
use minnow_runtime::Model;
use serde_json::json;

use crate::support::{assemble, load};

/// The vocabulary is the 256 bytes, a space, these, and the timestamps.
const SPECIAL: [&str; 10] = [
    "endoftext",
    "startoftranscript",
    "en",
    "de",
    "translate",
    "transcribe",
    "startoflm",
    "startofprev",
    "nospeech",
    "notimestamps",
];
const SPACE: Token = 256;
const FIRST_TIMESTAMP: Token = SPACE + 1 + SPECIAL.len() as Token;
const VOCABULARY: usize = FIRST_TIMESTAMP as usize + 1501;
const ENCODER_POSITIONS: usize = 1500;

pub fn special(name: &str) -> Token {
    SPACE + 1 + SPECIAL.iter().position(|known| *known == name).unwrap() as Token
}

/// In `"|0.5|Hi.|2|"`, the numbers are timestamps.
pub fn tokens(script: impl AsRef<[u8]>) -> Vec<Token> {
    let part = |(index, part): (usize, &[u8])| match index % 2 {
        0 => part.iter().map(|&byte| if byte == b' ' { SPACE } else { byte.into() }).collect(),
        _ => vec![
            FIRST_TIMESTAMP + (str::from_utf8(part).unwrap().parse::<f32>().unwrap() * 50.0).round() as Token,
        ],
    };
    script.as_ref().split(|&byte| byte == b'|').enumerate().flat_map(part).collect()
}

fn file() -> Vec<u8> {
    const WIDTH: u64 = 32;
    let mut metadata = Metadata::default();
    metadata.set("general.architecture", "whisper");
    metadata.set("whisper.embedding_length", WIDTH as u32);
    metadata.set("whisper.attention.layer_norm_epsilon", 1e-5f32);
    metadata.set("whisper.encoder.mel_bins", 80u32);
    for (stack, context) in [("whisper", 448), ("whisper.encoder", ENCODER_POSITIONS as u32)] {
        let sizes = [
            ("context_length", context),
            ("block_count", 1),
            ("feed_forward_length", 32),
            ("attention.head_count", 1),
        ];
        sizes.into_iter().for_each(|(key, value)| metadata.set(&format!("{stack}.{key}"), value));
    }
    let mut entries = Vec::from_iter((0..256).map(|byte| (format!("<0x{byte:02X}>"), TokenKind::Byte)));
    entries.push(("▁".into(), TokenKind::Normal));
    let names =
        SPECIAL.map(String::from).into_iter().chain((0..=1500).map(|at| format!("{:.2}", at as f32 / 50.0)));
    entries.extend(names.map(|name| (format!("<|{name}|>"), TokenKind::Control)));
    metadata.set("tokenizer.ggml.model", "llama");
    metadata.set("tokenizer.ggml.add_space_prefix", false);
    metadata.set("tokenizer.ggml.tokens", Array::of_strings(entries.iter().map(|entry| &entry.0)));
    metadata.set("tokenizer.ggml.token_type", Array::of_i32(entries.iter().map(|entry| entry.1 as i32)));
    metadata.set("tokenizer.ggml.scores", Array::of_f32(entries.iter().map(|_| 0.0)));
    metadata.set("tokenizer.ggml.suppress_tokens", Array::of_i32([i32::from(b'[')]));

    let mut shapes = vec![
        ("encoder.positional_embedding".into(), vec![WIDTH, ENCODER_POSITIONS as u64]),
        ("decoder.positional_embedding".into(), vec![WIDTH, 448]),
        ("decoder.token_embedding.weight".into(), vec![WIDTH, VOCABULARY as u64]),
    ];
    let mut add = |name: String, shape: &[u64]| {
        shapes.extend((!name.ends_with("key")).then(|| (format!("{name}.bias"), vec![WIDTH])));
        shapes.push((format!("{name}.weight"), shape.to_vec()));
    };
    add("encoder.conv1".into(), &[3, 80, WIDTH]);
    add("encoder.conv2".into(), &[3, WIDTH, WIDTH]);
    for (stack, norm, attentions) in
        [("encoder", "ln_post", &["attn"][..]), ("decoder", "ln", &["attn", "cross_attn"])]
    {
        add(format!("{stack}.{norm}"), &[WIDTH]);
        for &sublayer in attentions.iter().chain(&["mlp"]) {
            add(format!("{stack}.blocks.0.{sublayer}_ln"), &[WIDTH]);
            let matrices =
                if sublayer == "mlp" { &["0", "2"][..] } else { &["query", "key", "value", "out"] };
            matrices
                .iter()
                .for_each(|matrix| add(format!("{stack}.blocks.0.{sublayer}.{matrix}"), &[WIDTH, WIDTH]));
        }
    }
    let tensor = |(name, shape)| TensorInfo::new(name, shape, TensorType::F32).unwrap();
    let tensors = Vec::from_iter(shapes.into_iter().map(tensor));
    let zeros =
        |name: &str| vec![0; tensors.iter().find(|tensor| tensor.name == name).unwrap().bytes as usize];
    assemble(Header { metadata, tensors: tensors.clone() }, zeros)
}

/// What the decoder does, and what it was asked.
#[derive(Default)]
pub struct Script {
    /// The tokens of each attempt, and the logit that they get. Other text gets 0.
    pub attempts: Vec<(Vec<Token>, f32)>,
    /// The logits after the start token alone. German is likelier than English.
    pub no_speech_logit: f32,
    pub prompts: Vec<Vec<Token>>,
    pub is_device_lost: bool,
}

struct ScriptedBackend {
    script: Rc<RefCell<Script>>,
    tokens: Vec<Token>,
    logits: Vec<f32>,
}

impl Backend for ScriptedBackend {
    fn load(&mut self, _: WeightId, _: usize, _: &[u8]) -> Result<()> {
        Ok(())
    }

    fn submit(&mut self, batch: Batch) -> Result<()> {
        ensure!(!self.script.borrow().is_device_lost, DeviceLost, "the GPU device was lost");
        for row in &batch.rows {
            if let Some(position) = (row.position as usize).checked_sub(ENCODER_POSITIONS) {
                self.tokens.truncate(position);
                self.tokens.push(row.token);
            }
        }
        if !batch.rows.last().is_some_and(|row| row.wants_logits) {
            return Ok(());
        }
        let script = &mut *self.script.borrow_mut();
        self.logits = vec![0.0; VOCABULARY];
        self.logits[SPACE as usize + 1..].fill(-30.0);
        let is_task = |token: &Token| [special("transcribe"), special("translate")].contains(token);
        let Some(task) = self.tokens.iter().position(is_task) else {
            self.logits[special("de") as usize] = 1.0;
            self.logits[special("nospeech") as usize] = script.no_speech_logit;
            return Ok(());
        };
        let sampled = self.tokens.len() - task - 1;
        script.prompts.extend((sampled == 0).then(|| self.tokens.clone()));
        let (wanted, logit) = &script.attempts[(script.prompts.len() - 1).min(script.attempts.len() - 1)];
        match wanted.get(sampled) {
            Some(&token) => self.logits[token as usize] = if token <= SPACE { *logit } else { 30.0 },
            None => self.logits[special("endoftext") as usize] = 30.0,
        }
        Ok(())
    }

    fn poll(&mut self, _: &Waker) -> Poll<Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn logits(&mut self, _: usize) -> &mut [f32] {
        &mut self.logits
    }

    fn cache_bytes(&self) -> u64 {
        0
    }
}

pub fn scripted_model() -> (Model, Rc<RefCell<Script>>) {
    let mut model = load(&[&file()], json!({ "maxConcurrent": 1 })).unwrap();
    let script = Rc::<RefCell<Script>>::default();
    model.loaded.backend =
        Box::new(ScriptedBackend { script: script.clone(), tokens: Vec::new(), logits: Vec::new() });
    (model, script)
}
