//! The one table of ways to write tool calls. Grammars, the reader and the writer all follow it.

use serde_json::Value;

use crate::ToolCall;

/// How a call's arguments are written.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Dialect {
    Json,
    /// `city="Oslo", days=2`
    Python,
    /// `<parameter=city>\nOslo\n</parameter>\n`
    Tags,
    /// `{city:<|"|>Oslo<|"|>,days:2}`
    Gemma,
}

pub const TAG_START: &str = "<parameter=";
pub const TAG_END: &str = "\n</parameter>\n";
pub const GEMMA_QUOTE: &str = "<|\"|>";

/// How the model is told of the tools.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Listing {
    ByTemplate,
    /// As the `tools` field of the system message.
    InSystemMessage,
    /// The model has no format of its own.
    ByInstructions,
}

/// Calls are `prelude? opener start call (between call)* end`, and a call is
/// `before_name NAME after_name ARGUMENTS after_arguments`.
pub struct Format {
    /// A template that has this uses the format.
    sign: &'static str,
    pub listing: Listing,
    pub prelude: &'static str,
    pub opener: &'static str,
    pub start: &'static str,
    pub before_name: &'static str,
    pub after_name: &'static str,
    pub dialect: Dialect,
    pub after_arguments: &'static str,
    /// With none, a reply is one call or none, and has no text before it.
    pub between: Option<&'static str>,
    pub end: &'static str,
}

const HERMES: Format = Format {
    sign: "<tool_call>",
    listing: Listing::ByTemplate,
    prelude: "",
    opener: "<tool_call>",
    start: "",
    before_name: "\n{\"name\": \"",
    after_name: "\", \"arguments\": ",
    dialect: Dialect::Json,
    after_arguments: "}\n</tool_call>",
    between: Some("\n<tool_call>"),
    end: "",
};

const MISTRAL_LIST: Format = Format {
    sign: "[TOOL_CALLS]",
    opener: "[TOOL_CALLS]",
    start: "[",
    before_name: "{\"name\": \"",
    after_arguments: "}",
    between: Some(", "),
    end: "]",
    ..HERMES
};

const FORMATS: &[Format] = &[
    // Gemma 4.
    Format {
        sign: "<|tool_call>",
        opener: "<|tool_call>",
        before_name: "call:",
        after_name: "",
        dialect: Dialect::Gemma,
        after_arguments: "<tool_call|>",
        between: Some("<|tool_call>"),
        ..HERMES
    },
    // Qwen3.5 and Qwen3 Coder.
    Format {
        sign: "<function=",
        before_name: "\n<function=",
        after_name: ">\n",
        dialect: Dialect::Tags,
        after_arguments: "</function>\n</tool_call>",
        ..HERMES
    },
    HERMES,
    // Mistral since 2025.
    Format {
        sign: "[ARGS]",
        opener: "[TOOL_CALLS]",
        before_name: "",
        after_name: "[ARGS]",
        after_arguments: "",
        between: Some("[TOOL_CALLS]"),
        ..HERMES
    },
    MISTRAL_LIST,
    // LFM2.
    Format {
        sign: "List of tools: ",
        opener: "<|tool_call_start|>",
        before_name: "",
        after_name: "(",
        dialect: Dialect::Python,
        after_arguments: ")",
        end: "]<|tool_call_end|>",
        ..MISTRAL_LIST
    },
    // Phi-4 mini.
    Format {
        sign: "<|/tool|>",
        listing: Listing::InSystemMessage,
        opener: "<|tool_call|>",
        end: "]<|/tool_call|>",
        ..MISTRAL_LIST
    },
    // Llama 3.1 and later.
    Format {
        sign: "ipython",
        prelude: "<|python_tag|>",
        opener: "{\"name\": \"",
        before_name: "",
        after_name: "\", \"parameters\": ",
        after_arguments: "}",
        between: None,
        ..HERMES
    },
];

/// JSON with the spaces that Python writes, which models are trained on.
fn spaced(value: &Value) -> String {
    match value {
        Value::Array(items) => format!("[{}]", items.iter().map(spaced).collect::<Vec<_>>().join(", ")),
        Value::Object(fields) => {
            let fields =
                fields.iter().map(|(key, value)| format!("{}: {}", Value::from(&key[..]), spaced(value)));
            format!("{{{}}}", fields.collect::<Vec<_>>().join(", "))
        }
        other => other.to_string(),
    }
}

impl Format {
    pub fn of(template: &str) -> &'static Self {
        const FALLBACK: Format = Format { listing: Listing::ByInstructions, ..HERMES };
        FORMATS.iter().find(|format| template.contains(format.sign)).unwrap_or(&FALLBACK)
    }

    /// Every text in which it may have a control token.
    pub fn markup(&self) -> [&'static str; 6] {
        let quote = if self.dialect == Dialect::Gemma { GEMMA_QUOTE } else { "" };
        [self.prelude, self.opener, self.after_name, self.after_arguments, self.end, quote]
    }

    /// For templates that leave earlier calls to the message's content, which all take JSON or Python. Gives text
    /// and markup in turn.
    pub fn write(&self, content: &str, calls: &[ToolCall]) -> Vec<String> {
        let (mut pieces, mut before) = (vec![content.into()], [self.opener, self.start].concat());
        for ToolCall { name, arguments, .. } in calls {
            let keyword = |(key, value): (&String, &Value)| match value {
                Value::Bool(true) => format!("{key}=True"),
                Value::Bool(false) => format!("{key}=False"),
                Value::Null => format!("{key}=None"),
                other => format!("{key}={}", spaced(other)),
            };
            let arguments = match (self.dialect, arguments) {
                (Dialect::Python, Value::Object(fields)) => {
                    fields.iter().map(keyword).collect::<Vec<_>>().join(", ")
                }
                _ => spaced(arguments),
            };
            pieces.extend([before + self.before_name, name.clone(), self.after_name.into(), arguments]);
            before = [self.after_arguments, self.between.unwrap_or("\n")].concat();
        }
        pieces.push([self.after_arguments, self.end].concat());
        pieces
    }
}
