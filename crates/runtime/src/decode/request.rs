//! A generation request: its input, its options, and the valid range of each.

use minnow_engine::{
    Result, Token, bail, ensure,
    generation::{GenerationConfig, SamplerConfig},
    vision::Picture,
};
use serde_json::Value;

use super::sampling::SamplingOverrides;
use crate::{
    Message, OutputConstraint,
    chat::{Prefill, tools::Tools},
    fields::{Fields, UNBOUNDED, as_integer, invalid_value, one_or_more},
};

/// The most alternatives that can be reported for each token.
pub const MAX_TOP_LOGPROBS: i64 = 100;
const MAX_STOPS: usize = 256;
const MAX_STOP_BYTES: usize = 1024;

#[derive(Clone, Debug)]
pub enum Input {
    Messages(Vec<Message>),
    /// Raw text, which bypasses the chat template. Control tokens in it are parsed as such.
    Prompt(String),
    /// The reply is the text between these two.
    FillInTheMiddle {
        prefix: String,
        suffix: String,
    },
    Tokens(Vec<Token>),
}

impl Input {
    pub fn from_json(input: &Value) -> Result<Self> {
        match input {
            Value::String(text) => Ok(Self::Messages(vec![Message::new("user", text)])),
            Value::Array(messages) => {
                ensure!(!messages.is_empty(), InvalidArgument, "the list of messages is empty");
                let read = |(index, value)| {
                    Message::from_json(value).map_err(|error| error.within(&format!("message {index}")))
                };
                let messages: Vec<_> = messages.iter().enumerate().map(read).collect::<Result<_>>()?;
                if let Some(index) = messages[..messages.len() - 1].iter().position(|it| it.is_prefix) {
                    bail!(InvalidArgument, "message {index}: only the last message can be a prefix");
                }
                Ok(Self::Messages(messages))
            }
            Value::Object(_) => {
                let mut fields = Fields::new(input, "the input", "input field")?;
                let prompt = fields.text("prompt")?;
                let suffix = fields.text("suffix")?;
                let tokens = fields.raw("tokens");
                fields.finish()?;
                match (prompt, suffix, tokens) {
                    (Some(prompt), None, None) => Ok(Self::Prompt(prompt.into())),
                    (Some(prefix), Some(suffix), None) => {
                        Ok(Self::FillInTheMiddle { prefix: prefix.into(), suffix: suffix.into() })
                    }
                    (None, None, Some(tokens)) => Self::token_ids(tokens).map(Self::Tokens),
                    (None, Some(_), _) => {
                        bail!(InvalidArgument, "a suffix needs a prompt, which may be empty")
                    }
                    _ => bail!(InvalidArgument, "the input must have exactly one of prompt and tokens"),
                }
            }
            other => Err(invalid_value(
                "the input",
                "a string, a list of messages, { prompt } or { tokens }",
                other,
            )),
        }
    }

    pub fn token_ids(list: &Value) -> Result<Vec<Token>> {
        let ids = list.as_array().ok_or_else(|| invalid_value("tokens", "a list of token ids", list))?;
        let read = |id| as_integer(id).and_then(|id| id.try_into().ok());
        ids.iter()
            .map(|id| read(id).ok_or_else(|| invalid_value("a token id", "a whole number, 0 or more", id)))
            .collect()
    }
}

#[derive(Clone, Debug)]
pub struct Request {
    pub input: Input,
    pub settings: GenerationConfig,
    /// These override the model file's parameters, which in turn override those in `settings`.
    pub sampling: SamplingOverrides,
    /// Passed to the template as `enable_thinking` and as `thinking`.
    pub thinking: Option<bool>,
    /// Whether to use the prefix cache.
    pub cache_prompt: bool,
    pub constraint: Option<OutputConstraint>,
    pub tools: Option<Tools>,
    /// The name of the LoRA adapter to apply.
    pub adapter: Option<String>,
    /// Whether to drop the oldest turns of a conversation that exceeds the context, or the start of a raw
    /// prompt. Otherwise it is an error.
    pub drops_oldest: bool,
    /// Token healing: whether the text that the reply continues may end inside a token.
    pub heals_tokens: bool,
    /// The most tokens for one picture. The host passes it to [`Model::preprocessing`](crate::Model::preprocessing).
    pub image_tokens: Option<usize>,
    /// What the messages' images refer to. The host prepares them.
    pub pictures: Vec<Picture>,
}

impl Request {
    pub fn new(input: Input, settings: GenerationConfig) -> Self {
        Self {
            input,
            settings,
            sampling: SamplingOverrides::default(),
            thinking: None,
            cache_prompt: true,
            constraint: None,
            tools: None,
            adapter: None,
            drops_oldest: false,
            heals_tokens: false,
            image_tokens: None,
            pictures: Vec::new(),
        }
    }

    pub fn has_images(&self) -> bool {
        matches!(&self.input, Input::Messages(messages) if messages.iter().any(|it| !it.images.is_empty()))
    }

    /// Whether it needs a [`GrammarCompiler`](crate::GrammarCompiler).
    pub fn is_constrained(&self) -> bool {
        self.constraint.is_some() || self.tools.as_ref().is_some_and(|tools| !tools.callable().is_empty())
    }

    /// The start of the reply, if the last message gives it.
    pub(crate) fn prefill(&self) -> Option<Prefill<'_>> {
        if let Input::Messages(messages) = &self.input { Prefill::of(messages) } else { None }
    }

    /// Whether the reply carries on from the caller's text, and does not start a message of its own.
    pub(crate) fn continues_text(&self) -> bool {
        !matches!(self.input, Input::Messages(_)) || self.prefill().is_some_and(|it| !it.text().is_empty())
    }

    /// `random_seed` is used if the options have no seed.
    pub fn from_json(input: &Value, options: &Value, random_seed: u64) -> Result<Self> {
        let input = Input::from_json(input)?;
        let mut fields = Fields::of_options(options)?;
        let overrides = SamplingOverrides::from_request(&mut fields)?;
        let sampling = SamplerConfig {
            logit_bias: fields
                .read("logitBias", "a map of token ids to numbers", logit_biases)?
                .unwrap_or_default(),
            seed: fields.read("seed", "a whole number", as_integer)?.map_or(random_seed, |seed| seed as u64),
            ..SamplerConfig::default()
        };
        let stops = |value: &Value| {
            one_or_more(value, |text| (1..=MAX_STOP_BYTES).contains(&text.len()).then(|| text.to_owned()))
                .filter(|stops| stops.len() <= MAX_STOPS)
        };
        let expected =
            format!("a string of 1 to {MAX_STOP_BYTES} bytes, or a list of up to {MAX_STOPS} such");
        let settings = GenerationConfig {
            sampling,
            max_tokens: fields.count("maxTokens", 1..=UNBOUNDED)?,
            stop: fields.read("stop", &expected, stops)?.unwrap_or_default(),
            ignore_eos: fields.flag("ignoreEos")?.unwrap_or(false),
            logprobs: fields.count("logprobs", 0..=MAX_TOP_LOGPROBS)?,
        };
        let request = Self {
            input,
            settings,
            sampling: overrides,
            thinking: fields.flag("thinking")?,
            cache_prompt: fields.flag("cachePrompt")?.unwrap_or(true),
            constraint: OutputConstraint::read(&mut fields)?,
            tools: Tools::read(&mut fields)?,
            adapter: fields.text("adapter")?.map(str::to_owned),
            heals_tokens: fields.flag("tokenHealing")?.unwrap_or(false),
            image_tokens: fields.count("imageTokens", 1..=UNBOUNDED)?,
            pictures: Vec::new(),
            drops_oldest: fields.choice("overflow", &["drop-oldest", "error"])? == Some("drop-oldest"),
        };
        fields.finish()?;
        ensure!(
            request.tools.is_none() || matches!(request.input, Input::Messages(_)),
            InvalidArgument,
            "tools need messages, and not a prompt"
        );
        ensure!(
            !(request.is_constrained() && request.settings.ignore_eos),
            InvalidArgument,
            "ignoreEos cannot go with a schema, regex, grammar or tools, which say where a reply ends"
        );
        ensure!(
            !(request.is_constrained() && request.heals_tokens && request.continues_text()),
            InvalidArgument,
            "tokenHealing cannot go with a schema, regex, grammar or tools"
        );
        Ok(request)
    }
}

fn logit_biases(value: &Value) -> Option<Vec<(Token, f32)>> {
    let bias = |value: &Value| match value.as_f64() {
        // Large enough to decide, and small enough that no penalty overflows.
        Some(bias) => Some(bias.clamp(-1e9, 1e9) as f32),
        // JSON has no infinity.
        None => (value == "-Infinity").then_some(f32::NEG_INFINITY),
    };
    value.as_object()?.iter().map(|(token, value)| Some((token.parse().ok()?, bias(value)?))).collect()
}
