//! What callers may ask for, and the range of each option.

use minnow_engine::{
    Result, Token, bail, ensure,
    generation::{Sampling, Settings},
};
use serde_json::Value;

use crate::{
    Message,
    fields::{Fields, whole, wrong},
};

const ANY: i64 = i64::MAX;
const ROLES: &[&str] = &["system", "developer", "user", "assistant", "tool"];
const MAX_STOPS: usize = 256;
const MAX_STOP_BYTES: usize = 1024;

const DEFAULT_CONCURRENT: usize = 4;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum BackendChoice {
    /// The GPU if it is a real one and works, and otherwise the CPU.
    Auto,
    #[default]
    Cpu,
    Gpu,
}

#[derive(Clone, Debug, Default)]
pub struct LoadOptions {
    pub backend: BackendChoice,
    pub gpu_layers: Option<usize>,
    pub threads: Option<usize>,
    pub context_length: Option<usize>,
    pub max_concurrent: Option<usize>,
    pub memory_limit: Option<u64>,
    /// For callers that make their own batches: the most rows that want logits in one.
    pub outputs: Option<usize>,
    pub chat_template: Option<String>,
    /// One digest for each shard, in lower case. The host checks them, since it does the I/O.
    pub sha256: Vec<String>,
}

impl LoadOptions {
    pub fn wants_gpu(&self) -> bool {
        self.backend != BackendChoice::Cpu && self.gpu_layers != Some(0)
    }

    pub fn concurrency(&self) -> usize {
        self.max_concurrent.unwrap_or(DEFAULT_CONCURRENT)
    }

    pub fn from_json(options: &Value) -> Result<Self> {
        let mut fields = Fields::new(options, "the options", "option")?;
        fields.reserve(&["draft", "adapters"])?;
        let backend = match fields.choice("backend", &["auto", "cpu", "webgpu"])? {
            Some("cpu") => BackendChoice::Cpu,
            Some("webgpu") => BackendChoice::Gpu,
            _ => BackendChoice::Auto,
        };
        let gpu_layers = fields.count("gpuLayers", 0..=ANY)?;
        let cache = fields.choice("kvCache", &["f16", "q8_0", "q4_0"])?.unwrap_or("f16");
        let digests = |value: &Value| {
            let is_digest =
                |text: &str| text.len() == 64 && text.bytes().all(|byte| byte.is_ascii_hexdigit());
            one_or_more(value, |text| is_digest(text).then(|| text.to_ascii_lowercase()))
                .filter(|digests| !digests.is_empty())
        };
        let options = Self {
            backend,
            gpu_layers,
            threads: fields.count("threads", 1..=256)?,
            context_length: fields.count("contextLength", 2..=ANY)?,
            max_concurrent: fields.count("maxConcurrent", 1..=256)?,
            memory_limit: fields.whole("memoryLimit", 1..=ANY)?.map(|bytes| bytes as u64),
            outputs: None,
            chat_template: fields.text("chatTemplate")?.map(str::to_owned),
            sha256: fields.read("sha256", "64 hex digits, or a list of such", digests)?.unwrap_or_default(),
        };
        fields.finish()?;
        ensure!(
            cache == "f16",
            InvalidArgument,
            "kvCache \"{cache}\" is not supported in this version; use \"f16\""
        );
        ensure!(
            backend != BackendChoice::Gpu || gpu_layers != Some(0),
            InvalidArgument,
            "gpuLayers must be 1 or more when the back end is \"webgpu\""
        );
        ensure!(
            backend != BackendChoice::Cpu || gpu_layers.unwrap_or(0) == 0,
            InvalidArgument,
            "gpuLayers must be 0 when the back end is \"cpu\""
        );
        if let Some(source) = &options.chat_template {
            crate::ChatTemplate::new(source)?;
        }
        Ok(options)
    }
}

fn one_or_more<T>(value: &Value, read: impl Fn(&str) -> Option<T>) -> Option<Vec<T>> {
    let items = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
    items.iter().map(|item| read(item.as_str()?)).collect()
}

#[derive(Clone, Debug)]
pub enum Input {
    Messages(Vec<Message>),
    /// Text for no template. Control tokens in it are read as such.
    Prompt(String),
    Tokens(Vec<Token>),
}

impl Input {
    pub fn from_json(input: &Value) -> Result<Self> {
        match input {
            Value::String(text) => {
                Ok(Self::Messages(vec![Message { role: "user".into(), content: text.clone() }]))
            }
            Value::Array(messages) => {
                ensure!(!messages.is_empty(), InvalidArgument, "the list of messages is empty");
                let read = |(index, value)| {
                    message(value).map_err(|error| error.within(&format!("message {index}")))
                };
                messages.iter().enumerate().map(read).collect::<Result<_>>().map(Self::Messages)
            }
            Value::Object(_) => {
                let mut fields = Fields::new(input, "the input", "input field")?;
                let (prompt, tokens) = (fields.text("prompt")?, fields.raw("tokens"));
                fields.finish()?;
                match (prompt, tokens) {
                    (Some(prompt), None) => Ok(Self::Prompt(prompt.into())),
                    (None, Some(tokens)) => Self::token_ids(tokens).map(Self::Tokens),
                    _ => bail!(InvalidArgument, "the input must have exactly one of prompt and tokens"),
                }
            }
            other => Err(wrong("the input", "a string, a list of messages, { prompt } or { tokens }", other)),
        }
    }

    pub fn token_ids(list: &Value) -> Result<Vec<Token>> {
        let ids = list.as_array().ok_or_else(|| wrong("tokens", "a list of token ids", list))?;
        let read = |id| whole(id).and_then(|id| id.try_into().ok());
        ids.iter()
            .map(|id| read(id).ok_or_else(|| wrong("a token id", "a whole number, 0 or more", id)))
            .collect()
    }
}

fn message(value: &Value) -> Result<Message> {
    let mut fields = Fields::new(value, "it", "field")?;
    let (role, content) = (fields.choice("role", ROLES)?, fields.text("content")?);
    fields.finish()?;
    match (role, content) {
        (Some(role), Some(content)) => Ok(Message { role: role.into(), content: content.into() }),
        _ => bail!(InvalidArgument, "it needs a role and a content"),
    }
}

#[derive(Clone, Debug)]
pub struct Request {
    pub input: Input,
    pub settings: Settings,
    /// Passed to the template as `enable_thinking`.
    pub thinking: Option<bool>,
    pub cache_prompt: bool,
}

impl Request {
    /// `random_seed` is used if the options have no seed.
    pub fn from_json(input: &Value, options: &Value, random_seed: u64) -> Result<Self> {
        let input = Input::from_json(input)?;
        let mut fields = Fields::new(options, "the options", "option")?;
        fields.reserve(&["schema", "regex", "grammar", "tools", "toolChoice", "adapter"])?;
        let default = Sampling::default();
        let sampling = Sampling {
            temperature: fields.number("temperature", 0.0..=100.0)?.unwrap_or(default.temperature),
            top_k: fields.count("topK", 0..=ANY)?.unwrap_or(default.top_k),
            top_p: fields.number("topP", 0.0..=1.0)?.unwrap_or(default.top_p),
            min_p: fields.number("minP", 0.0..=1.0)?.unwrap_or(default.min_p),
            repeat_penalty: fields.number("repeatPenalty", 0.01..=100.0)?.unwrap_or(default.repeat_penalty),
            presence_penalty: fields.number("presencePenalty", -100.0..=100.0)?.unwrap_or(0.0),
            frequency_penalty: fields.number("frequencyPenalty", -100.0..=100.0)?.unwrap_or(0.0),
            logit_bias: fields
                .read("logitBias", "a map of token ids to numbers", biases)?
                .unwrap_or_default(),
            seed: fields.read("seed", "a whole number", whole)?.map_or(random_seed, |seed| seed as u64),
        };
        let stops = |value: &Value| {
            one_or_more(value, |text| (1..=MAX_STOP_BYTES).contains(&text.len()).then(|| text.to_owned()))
                .filter(|stops| stops.len() <= MAX_STOPS)
        };
        let expected =
            format!("a string of 1 to {MAX_STOP_BYTES} bytes, or a list of up to {MAX_STOPS} such");
        let settings = Settings {
            sampling,
            max_tokens: fields.count("maxTokens", 1..=ANY)?,
            stop: fields.read("stop", &expected, stops)?.unwrap_or_default(),
            ignore_eos: fields.flag("ignoreEos")?.unwrap_or(false),
            logprobs: fields.count("logprobs", 0..=100)?,
        };
        let (thinking, cache_prompt) =
            (fields.flag("thinking")?, fields.flag("cachePrompt")?.unwrap_or(true));
        fields.finish()?;
        Ok(Self { input, settings, thinking, cache_prompt })
    }
}

fn biases(value: &Value) -> Option<Vec<(Token, f32)>> {
    let bias = |value: &Value| match value.as_f64() {
        // Large enough to decide, and small enough that no penalty overflows.
        Some(bias) => Some(bias.clamp(-1e9, 1e9) as f32),
        // JSON has no infinity.
        None => (value == "-Infinity").then_some(f32::NEG_INFINITY),
    };
    value.as_object()?.iter().map(|(token, value)| Some((token.parse().ok()?, bias(value)?))).collect()
}

#[derive(Clone, Copy, Debug, Default)]
pub struct TokenizeOptions {
    pub special: bool,
    pub bos: bool,
}

impl TokenizeOptions {
    pub fn from_json(options: &Value) -> Result<Self> {
        let mut fields = Fields::new(options, "the options", "option")?;
        let options = Self {
            special: fields.flag("special")?.unwrap_or(false),
            bos: fields.flag("bos")?.unwrap_or(false),
        };
        fields.finish()?;
        Ok(options)
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct EmbedOptions {
    /// Whether a text that is too long loses its end. Otherwise it is an error.
    pub truncate: bool,
}

impl EmbedOptions {
    pub fn from_json(options: &Value) -> Result<Self> {
        let mut fields = Fields::new(options, "the options", "option")?;
        let options = Self { truncate: fields.flag("truncate")?.unwrap_or(false) };
        fields.finish()?;
        Ok(options)
    }
}
