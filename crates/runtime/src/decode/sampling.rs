//! Resolves sampling parameters (temperature, top-k, top-p, min-p and penalties) and validates their ranges.
//!
//! A request's values override those in the GGUF file, which override the engine's defaults. Those defaults
//! are defined only in the engine's `Default` implementation.

use std::ops::RangeInclusive;

use minnow_engine::{
    Result,
    generation::SamplerConfig,
    gguf::{Metadata, Value},
};

use crate::fields::{Fields, UNBOUNDED};

const TEMPERATURE: RangeInclusive<f32> = 0.0..=100.0;
const PROBABILITY: RangeInclusive<f32> = 0.0..=1.0;
const REPEAT_PENALTY: RangeInclusive<f32> = 0.01..=100.0;
const ADDED_PENALTY: RangeInclusive<f32> = -100.0..=100.0;

/// The parameters that a request, or a file, sets.
#[derive(Clone, Copy, Debug, Default)]
pub struct SamplingOverrides {
    temperature: Option<f32>,
    top_k: Option<usize>,
    top_p: Option<f32>,
    min_p: Option<f32>,
    repeat_penalty: Option<f32>,
    repeat_window: Option<usize>,
    presence_penalty: Option<f32>,
    frequency_penalty: Option<f32>,
}

impl SamplingOverrides {
    pub(crate) fn from_request(fields: &mut Fields) -> Result<Self> {
        Ok(Self {
            temperature: fields.number("temperature", TEMPERATURE)?,
            top_k: fields.count("topK", 0..=UNBOUNDED)?,
            top_p: fields.number("topP", PROBABILITY)?,
            min_p: fields.number("minP", PROBABILITY)?,
            repeat_penalty: fields.number("repeatPenalty", REPEAT_PENALTY)?,
            repeat_window: None,
            presence_penalty: fields.number("presencePenalty", ADDED_PENALTY)?,
            frequency_penalty: fields.number("frequencyPenalty", ADDED_PENALTY)?,
        })
    }

    /// Reads `general.sampling.*`. These are only recommendations, so a value out of range is ignored.
    pub(crate) fn from_metadata(metadata: &Metadata) -> Self {
        // Converters copy them from JSON, so a float may be stored as an integer, and the reverse.
        let number = |name: &str| match *metadata.0.get(&format!("general.sampling.{name}"))? {
            Value::Int(int, _) => Some(int as f32),
            Value::Float(float, _) => Some(float as f32),
            _ => None,
        };
        let within = |name, range: RangeInclusive<f32>| number(name).filter(|number| range.contains(number));
        Self {
            temperature: within("temp", TEMPERATURE),
            // −1 keeps every token, as 0 does.
            top_k: number("top_k").map(|count| count as usize),
            top_p: within("top_p", PROBABILITY),
            min_p: within("min_p", PROBABILITY),
            repeat_penalty: within("penalty_repeat", REPEAT_PENALTY),
            // −1 is the whole context.
            repeat_window: number("penalty_last_n")
                .map(|count| if count < 0.0 { usize::MAX } else { count as usize }),
            presence_penalty: within("penalty_present", ADDED_PENALTY),
            frequency_penalty: within("penalty_freq", ADDED_PENALTY),
        }
    }

    /// `base`, with the parameters that are set here replaced.
    pub(crate) fn apply_to(self, base: SamplerConfig) -> SamplerConfig {
        SamplerConfig {
            temperature: self.temperature.unwrap_or(base.temperature),
            top_k: self.top_k.unwrap_or(base.top_k),
            top_p: self.top_p.unwrap_or(base.top_p),
            min_p: self.min_p.unwrap_or(base.min_p),
            repeat_penalty: self.repeat_penalty.unwrap_or(base.repeat_penalty),
            repeat_window: self.repeat_window.unwrap_or(base.repeat_window),
            presence_penalty: self.presence_penalty.unwrap_or(base.presence_penalty),
            frequency_penalty: self.frequency_penalty.unwrap_or(base.frequency_penalty),
            ..base
        }
    }
}
