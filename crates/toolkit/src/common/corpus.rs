//! Reads a corpus to calibrate or train on, as plain text or as JSONL of chats and texts, and tokenizes it.

use std::{ops::Range, path::Path};

use minnow_engine::{Result, Token, bail, ensure, error, gguf::Metadata, tokenizer::Tokenizer};
use minnow_native::files::{hex, json_lines, lines, read_text};
use minnow_runtime::{ChatTemplate, Fields, Input, Request};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

/// Chat templates that print the date get this fixed one, so that a run is reproducible.
const TEMPLATE_UNIX_MS: f64 = 1_735_689_600_000.0;

#[derive(Clone, Debug, PartialEq)]
pub struct Example {
    pub tokens: Vec<Token>,
    /// The loss mask: the positions of the tokens that the model learns to predict.
    pub scored: Vec<Range<usize>>,
    /// Its line in a JSONL file, from 1. Zero for plain text.
    pub line: usize,
    pub is_chat: bool,
}

impl Example {
    fn of_text(tokens: Vec<Token>, line: usize) -> Self {
        Self { scored: Vec::new(), tokens, line, is_chat: false }.with_loss_on_all_tokens()
    }

    /// With a loss at every token but the first, which nothing predicts.
    pub fn with_loss_on_all_tokens(self) -> Self {
        Self { scored: Vec::from_iter(Some(1..self.tokens.len())), ..self }
    }
}

pub struct Corpus {
    /// Text is cut into chunks of the context length. Chats are whole, however long.
    pub examples: Vec<Example>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CorpusFormat {
    Text,
    /// One object on each line, with either `messages` or `text`.
    Jsonl,
}

impl CorpusFormat {
    pub const ALL: [Self; 2] = [Self::Text, Self::Jsonl];

    pub fn name(self) -> &'static str {
        ["text", "jsonl"][self as usize]
    }

    /// `.json` counts as JSONL, so that a JSON array is refused rather than tokenized as prose.
    fn from_extension(path: &Path) -> Self {
        let extension = path.extension().unwrap_or_default().to_ascii_lowercase();
        if ["jsonl", "ndjson", "json"].iter().any(|known| extension == *known) {
            Self::Jsonl
        } else {
            Self::Text
        }
    }
}

/// Refuses JSONL that is about to be read as text, where the model would silently learn its braces and keys.
fn ensure_not_jsonl(path: &Path, text: &str) -> Result<()> {
    let first_line = lines(text).find(|line| !line.trim().is_empty()).unwrap_or_default();
    ensure!(
        !serde_json::from_str::<Value>(first_line).is_ok_and(|value| value.is_object()),
        InvalidArgument,
        "{} starts with a JSON object, but its name does not end in .jsonl; rename it, or give --data-format jsonl or --data-format text",
        path.display()
    );
    Ok(())
}

struct Reader {
    tokenizer: Tokenizer,
    template: Result<ChatTemplate>,
    context: usize,
}

impl Reader {
    fn text(&self, text: &str, line: usize) -> Vec<Example> {
        let bos = self.tokenizer.bos.filter(|_| self.tokenizer.adds_bos);
        let tokens = self.tokenizer.encode(text, false);
        let chunks = tokens.chunks(self.context - usize::from(bos.is_some()));
        let examples = chunks.map(|chunk| Example::of_text(bos.iter().chain(chunk).copied().collect(), line));
        examples.filter(|example| example.tokens.len() > 1).collect()
    }

    fn line(&self, value: &Value, line: usize) -> Result<Vec<Example>> {
        // Other fields are the user's own, such as an id.
        let mut fields = Fields::new(value, "it", "field")?;
        match (fields.text("text")?, fields.raw("messages")) {
            (Some(text), None) => Ok(self.text(text, line)),
            (None, Some(messages)) if messages.is_array() => {
                let options = json!({ "tools": fields.raw("tools"), "thinking": fields.raw("thinking") });
                self.chat(&Request::from_json(messages, &options, 0)?, line)
            }
            _ => bail!(InvalidArgument, "it needs either a list of messages, or a text"),
        }
    }

    /// One example for the whole chat. If the template rewrites earlier replies, as by dropping their reasoning,
    /// one example for each reply.
    fn chat(&self, request: &Request, line: usize) -> Result<Vec<Example>> {
        let (template, Input::Messages(messages)) =
            (self.template.as_ref().map_err(Clone::clone)?, &request.input)
        else {
            bail!(InvalidArgument, "its messages must each have a role and a content");
        };
        let encode = |count: usize, is_finished| {
            template.encode_messages(
                &self.tokenizer,
                (&messages[..count], request),
                TEMPLATE_UNIX_MS,
                is_finished,
            )
        };
        let mut examples: Vec<Example> = Vec::new();
        for reply in (1..messages.len()).filter(|&at| messages[at].role == "assistant") {
            let prompt = encode(reply, false)?;
            let mut tokens = encode(reply + 1, true)?;
            let start = prompt.iter().zip(&tokens).take_while(|(a, b)| a == b).count().max(1);
            // A model stops at the end of its turn, and never writes what the template adds after that.
            let end = (start..tokens.len()).find(|&at| self.tokenizer.end_tokens().contains(&tokens[at]));
            tokens.truncate(end.map_or(tokens.len(), |end| end + 1));
            let earlier = examples.pop_if(|earlier| tokens.starts_with(&earlier.tokens));
            let mut scored = earlier.map_or(Vec::new(), |earlier| earlier.scored);
            scored.extend(Some(start..tokens.len()).filter(|reply| !reply.is_empty()));
            examples.push(Example { tokens, scored, line, is_chat: true });
        }
        if examples.is_empty() {
            examples.push(Example {
                tokens: encode(messages.len(), false)?,
                scored: Vec::new(),
                line,
                is_chat: true,
            });
        }
        Ok(examples)
    }
}

impl Corpus {
    /// With no `format`, the file's extension decides. `metadata` is the model's, for its tokenizer and its chat
    /// template.
    pub fn read(
        path: &Path,
        format: Option<CorpusFormat>,
        metadata: &Metadata,
        context: usize,
    ) -> Result<Self> {
        ensure!(context >= 2, InvalidArgument, "a context of {context} is too short; use 2 or more");
        let template = match metadata.string("tokenizer.chat_template")? {
            Some(source) => ChatTemplate::new(source),
            None => Err(error!(Template, "the model has no chat template; give it text, and not messages")),
        };
        let text = read_text(path)?;
        let reader = Reader { tokenizer: Tokenizer::new(metadata)?, template, context };
        let examples = match format.unwrap_or_else(|| CorpusFormat::from_extension(path)) {
            CorpusFormat::Jsonl => json_lines(path, &text, |value, line| reader.line(value, line))?.concat(),
            CorpusFormat::Text => {
                if format.is_none() {
                    ensure_not_jsonl(path, &text)?;
                }
                reader.text(lines(&text).collect::<Vec<_>>().join("\n").trim(), 0)
            }
        };
        ensure!(!examples.is_empty(), InvalidArgument, "{} has no text", path.display());
        Ok(Self { examples })
    }
}

/// A SHA-256 of token sequences, which does not depend on how their file was encoded.
pub fn digest<'a>(sequences: impl IntoIterator<Item = &'a Vec<Token>>) -> String {
    let mut hasher = Sha256::new();
    for tokens in sequences {
        hasher.update((tokens.len() as u64).to_le_bytes());
        tokens.iter().for_each(|token| hasher.update(token.to_le_bytes()));
    }
    hex(&hasher.finalize())
}
