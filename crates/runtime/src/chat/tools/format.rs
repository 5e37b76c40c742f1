//! Each model family's format for tool calls, as one table. The grammar, the parser and the writer of earlier
//! calls all follow it.

use serde_json::Value;

use crate::ToolCall;

/// How a call's arguments are written.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ArgumentSyntax {
    Json,
    /// `city="Oslo", days=2`
    Python,
    /// `<parameter=city>\nOslo\n</parameter>\n`
    Tags,
    /// `{city:<|"|>Oslo<|"|>,days:2}`, with the token that quotes a string.
    Gemma(&'static str),
}

pub const TAG_START: &str = "<parameter=";
pub const TAG_END: &str = "\n</parameter>\n";

/// How the model is told of the tools.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ToolListing {
    ByTemplate,
    /// As the `tools` field of the system message.
    InSystemMessage,
    /// The model has no format of its own, so instructions are added to the first message.
    ByInstructions,
}

/// Calls are `prelude? opener start call (between call)* end`, and a call is
/// `before_name NAME after_name ARGUMENTS after_arguments`.
pub struct ToolCallFormat {
    /// A chat template that contains this text uses the format.
    signature: &'static str,
    pub listing: ToolListing,
    pub prelude: &'static str,
    pub opener: &'static str,
    pub start: &'static str,
    pub before_name: &'static str,
    pub after_name: &'static str,
    pub syntax: ArgumentSyntax,
    pub after_arguments: &'static str,
    /// The separator between calls. If `None`, a reply has at most one call, and no text before it.
    pub between: Option<&'static str>,
    pub end: &'static str,
}

const HERMES: ToolCallFormat = ToolCallFormat {
    signature: "<tool_call>",
    listing: ToolListing::ByTemplate,
    prelude: "",
    opener: "<tool_call>",
    start: "",
    before_name: "\n{\"name\": \"",
    after_name: "\", \"arguments\": ",
    syntax: ArgumentSyntax::Json,
    after_arguments: "}\n</tool_call>",
    between: Some("\n<tool_call>"),
    end: "",
};

const MISTRAL_LIST: ToolCallFormat = ToolCallFormat {
    signature: "[TOOL_CALLS]",
    opener: "[TOOL_CALLS]",
    start: "[",
    before_name: "{\"name\": \"",
    after_arguments: "}",
    between: Some(", "),
    end: "]",
    ..HERMES
};

const FORMATS: &[ToolCallFormat] = &[
    // Gemma 4.
    ToolCallFormat {
        signature: "<|tool_call>",
        opener: "<|tool_call>",
        before_name: "call:",
        after_name: "",
        syntax: ArgumentSyntax::Gemma("<|\"|>"),
        after_arguments: "<tool_call|>",
        between: Some("<|tool_call>"),
        ..HERMES
    },
    // FunctionGemma.
    ToolCallFormat {
        signature: "<start_function_call>",
        opener: "<start_function_call>",
        before_name: "call:",
        after_name: "",
        syntax: ArgumentSyntax::Gemma("<escape>"),
        after_arguments: "<end_function_call>",
        between: Some("<start_function_call>"),
        ..HERMES
    },
    // Qwen3.5 and Qwen3 Coder.
    ToolCallFormat {
        signature: "<function=",
        before_name: "\n<function=",
        after_name: ">\n",
        syntax: ArgumentSyntax::Tags,
        after_arguments: "</function>\n</tool_call>",
        ..HERMES
    },
    HERMES,
    // Mistral since 2025.
    ToolCallFormat {
        signature: "[ARGS]",
        opener: "[TOOL_CALLS]",
        before_name: "",
        after_name: "[ARGS]",
        after_arguments: "",
        between: Some("[TOOL_CALLS]"),
        ..HERMES
    },
    MISTRAL_LIST,
    // LFM2.
    ToolCallFormat {
        signature: "List of tools: ",
        opener: "<|tool_call_start|>",
        before_name: "",
        after_name: "(",
        syntax: ArgumentSyntax::Python,
        after_arguments: ")",
        end: "]<|tool_call_end|>",
        ..MISTRAL_LIST
    },
    // Phi-4 mini.
    ToolCallFormat {
        signature: "<|/tool|>",
        listing: ToolListing::InSystemMessage,
        opener: "<|tool_call|>",
        end: "]<|/tool_call|>",
        ..MISTRAL_LIST
    },
    // Llama 3.1 and later.
    ToolCallFormat {
        signature: "ipython",
        prelude: "<|python_tag|>",
        opener: "{\"name\": \"",
        before_name: "",
        after_name: "\", \"parameters\": ",
        after_arguments: "}",
        between: None,
        ..HERMES
    },
];

/// JSON with the spacing of Python's `json.dumps`, which models are trained on.
fn python_json(value: &Value) -> String {
    match value {
        Value::Array(items) => format!("[{}]", items.iter().map(python_json).collect::<Vec<_>>().join(", ")),
        Value::Object(fields) => {
            let fields = fields
                .iter()
                .map(|(key, value)| format!("{}: {}", Value::from(&key[..]), python_json(value)));
            format!("{{{}}}", fields.collect::<Vec<_>>().join(", "))
        }
        other => other.to_string(),
    }
}

impl ToolCallFormat {
    pub fn of(template: &str) -> &'static Self {
        const FALLBACK: ToolCallFormat = ToolCallFormat { listing: ToolListing::ByInstructions, ..HERMES };
        FORMATS.iter().find(|format| template.contains(format.signature)).unwrap_or(&FALLBACK)
    }

    /// The format's strings that may contain a control token.
    pub fn markup(&self) -> [&'static str; 6] {
        let quote = if let ArgumentSyntax::Gemma(quote) = self.syntax { quote } else { "" };
        [self.prelude, self.opener, self.after_name, self.after_arguments, self.end, quote]
    }

    /// Writes earlier calls into a message's content, for templates that do not render them. All such formats
    /// use JSON or Python syntax. Returns `[text, markup, text, …]`.
    pub fn write(&self, content: &str, calls: &[ToolCall]) -> Vec<String> {
        let mut pieces = vec![content.into()];
        let mut before = [self.opener, self.start].concat();
        for ToolCall { name, arguments, .. } in calls {
            let keyword = |(key, value): (&String, &Value)| match value {
                Value::Bool(true) => format!("{key}=True"),
                Value::Bool(false) => format!("{key}=False"),
                Value::Null => format!("{key}=None"),
                other => format!("{key}={}", python_json(other)),
            };
            let arguments = match (self.syntax, arguments) {
                (ArgumentSyntax::Python, Value::Object(fields)) => {
                    fields.iter().map(keyword).collect::<Vec<_>>().join(", ")
                }
                _ => python_json(arguments),
            };
            pieces.extend([before + self.before_name, name.clone(), self.after_name.into(), arguments]);
            before = [self.after_arguments, self.between.unwrap_or("\n")].concat();
        }
        pieces.push([self.after_arguments, self.end].concat());
        pieces
    }
}
