//! What a request may ask for, and the range of each option.

use minnow_engine::{
    Result, Token, bail, ensure,
    generation::{Sampling, Settings},
};
use serde_json::Value;

use crate::{
    Message,
    fields::{ANY, Fields, one_or_more, whole, wrong},
    lark::ensure_within_limits,
    sampling::SamplingOverrides,
    tools::Tools,
};

const MAX_STOPS: usize = 256;
const MAX_STOP_BYTES: usize = 1024;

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
            Value::String(text) => Ok(Self::Messages(vec![Message::new("user", text)])),
            Value::Array(messages) => {
                ensure!(!messages.is_empty(), InvalidArgument, "the list of messages is empty");
                let read = |(index, value)| {
                    Message::from_json(value).map_err(|error| error.within(&format!("message {index}")))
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

/// What an answer must fit.
#[derive(Clone, Debug)]
pub enum Shape {
    Schema(Value),
    Regex(String),
    /// In Lark's syntax.
    Grammar(String),
}

impl Shape {
    fn read(fields: &mut Fields) -> Result<Option<Self>> {
        let is_schema = |value: &&Value| value.is_object() || value.is_boolean();
        let shapes = [
            fields
                .read("schema", "a JSON Schema", |value| Some(value).filter(is_schema))?
                .cloned()
                .map(Self::Schema),
            fields.text("regex")?.map(|regex| Self::Regex(regex.into())),
            fields.text("grammar")?.map(|grammar| Self::Grammar(grammar.into())),
        ];
        ensure!(
            shapes.iter().flatten().count() <= 1,
            InvalidArgument,
            "give only one of schema, regex and grammar"
        );
        let shape = shapes.into_iter().flatten().next();
        if let Some(Self::Schema(schema)) = &shape {
            ensure_within_limits(schema)?;
        }
        Ok(shape)
    }
}

#[derive(Clone, Debug)]
pub struct Request {
    pub input: Input,
    pub settings: Settings,
    /// These go over the model's own, and both over those in `settings`.
    pub sampling: SamplingOverrides,
    /// Passed to the template as `enable_thinking`.
    pub thinking: Option<bool>,
    pub cache_prompt: bool,
    pub shape: Option<Shape>,
    pub tools: Option<Tools>,
    pub adapter: Option<String>,
    /// Whether a conversation that is too long loses its oldest turns. Otherwise it is an error.
    pub drops_turns: bool,
}

impl Request {
    pub fn new(input: Input, settings: Settings) -> Self {
        Self {
            input,
            settings,
            sampling: SamplingOverrides::default(),
            thinking: None,
            cache_prompt: true,
            shape: None,
            tools: None,
            adapter: None,
            drops_turns: false,
        }
    }

    /// Whether it needs a [`Compiler`](crate::Compiler).
    pub fn is_constrained(&self) -> bool {
        self.shape.is_some() || self.tools.as_ref().is_some_and(|tools| !tools.callable().is_empty())
    }

    /// `random_seed` is used if the options have no seed.
    pub fn from_json(input: &Value, options: &Value, random_seed: u64) -> Result<Self> {
        let input = Input::from_json(input)?;
        let mut fields = Fields::new(options, "the options", "option")?;
        let overrides = SamplingOverrides::of_request(&mut fields)?;
        let sampling = Sampling {
            logit_bias: fields
                .read("logitBias", "a map of token ids to numbers", biases)?
                .unwrap_or_default(),
            seed: fields.read("seed", "a whole number", whole)?.map_or(random_seed, |seed| seed as u64),
            ..Sampling::default()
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
        let request = Self {
            input,
            settings,
            sampling: overrides,
            thinking: fields.flag("thinking")?,
            cache_prompt: fields.flag("cachePrompt")?.unwrap_or(true),
            shape: Shape::read(&mut fields)?,
            tools: Tools::read(&mut fields)?,
            adapter: fields.text("adapter")?.map(str::to_owned),
            drops_turns: fields.choice("overflow", &["drop-oldest", "error"])? == Some("drop-oldest"),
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
        Ok(request)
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
