//! The user's text or chats, as tokens to calibrate or train on.

use std::{
    ops::Range,
    path::{Path, PathBuf},
};

use minnow_engine::{Result, Token, bail, ensure, error, gguf::Metadata, tokenizer::Tokenizer};
use minnow_runtime::{ChatTemplate, Fields, Input, Request};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::files::{hex, json_lines, lines, read_text};

/// Templates that print the date get this one, so that a run can be repeated.
const TEMPLATE_UNIX_MS: f64 = 1_735_689_600_000.0;

/// Fewer tokens than this say nothing of a model's inputs.
pub const LEAST_CALIBRATION: usize = 512;
const CALIBRATION_CONTEXT: usize = 512;

#[derive(Clone, Debug, PartialEq)]
pub struct Example {
    pub tokens: Vec<Token>,
    /// The tokens that a model is to learn to predict.
    pub scored: Vec<Range<usize>>,
    /// Where a JSONL file has it.
    pub line: usize,
    pub is_chat: bool,
}

impl Example {
    fn of_text(tokens: Vec<Token>, line: usize) -> Self {
        Self { scored: Vec::new(), tokens, line, is_chat: false }.scored_throughout()
    }

    /// With a loss at every token but the first, which nothing predicts.
    pub fn scored_throughout(self) -> Self {
        Self { scored: Vec::from_iter(Some(1..self.tokens.len())), ..self }
    }
}

pub struct Corpus {
    /// Text comes cut to the context. Chats are whole, however long.
    pub examples: Vec<Example>,
}

/// A file is JSONL if its name says so, or if its first line is a JSON object.
fn is_jsonl(path: &Path, text: &str) -> bool {
    let ending = path.extension().unwrap_or_default().to_ascii_lowercase();
    let first = lines(text).find(|line| !line.trim().is_empty()).unwrap_or_default();
    ["jsonl", "ndjson", "json"].iter().any(|known| ending == *known)
        || serde_json::from_str::<Value>(first).is_ok_and(|value| value.is_object())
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
        let pieces = tokens.chunks(self.context - usize::from(bos.is_some()));
        let examples = pieces.map(|piece| Example::of_text(bos.iter().chain(piece).copied().collect(), line));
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

    /// One example, unless the template rewrites earlier replies: then one for each reply.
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
            let (prompt, mut tokens) = (encode(reply, false)?, encode(reply + 1, true)?);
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
    /// `metadata` is the model's, for its vocabulary and its chat template.
    pub fn read(path: &Path, metadata: &Metadata, context: usize) -> Result<Self> {
        ensure!(context >= 2, InvalidArgument, "a context of {context} is too short; use 2 or more");
        let template = match metadata.string("tokenizer.chat_template")? {
            Some(source) => ChatTemplate::new(source),
            None => Err(error!(Template, "the model has no chat template; give it text, and not messages")),
        };
        let (text, reader) =
            (read_text(path)?, Reader { tokenizer: Tokenizer::new(metadata)?, template, context });
        let examples = if is_jsonl(path, &text) {
            json_lines(path, &text, |value, line| reader.line(value, line))?.concat()
        } else {
            reader.text(lines(&text).collect::<Vec<_>>().join("\n").trim(), 0)
        };
        ensure!(!examples.is_empty(), InvalidArgument, "{} has no text", path.display());
        Ok(Self { examples })
    }
}

/// Text for a tool to measure a model on.
#[derive(Clone, Debug)]
pub struct Calibration {
    pub path: PathBuf,
    /// The most to take.
    pub tokens: usize,
}

impl Calibration {
    /// Takes pieces from all over the file, and records them in the model's `metadata`, under `minnow.TOOL`.
    pub fn sample(
        &self,
        tool: &str,
        metadata: &mut Metadata,
        notes: &mut Vec<String>,
    ) -> Result<Vec<Vec<Token>>> {
        let trained =
            format!("{}.context_length", metadata.string("general.architecture")?.unwrap_or_default());
        let context = metadata.int(&trained)?.unwrap_or(usize::MAX).min(CALIBRATION_CONTEXT);
        let corpus = Corpus::read(&self.path, metadata, context)?;
        let pieces: Vec<_> =
            corpus.examples.iter().flat_map(|example| example.tokens.chunks(context)).collect();
        let total: usize = pieces.iter().map(|piece| piece.len()).sum();
        ensure!(
            total >= LEAST_CALIBRATION,
            InvalidArgument,
            "{} has {total} tokens, and calibration needs at least {LEAST_CALIBRATION}; 16,000 are better",
            self.path.display()
        );
        let count = (self.tokens.min(total) as u64 * pieces.len() as u64 / total as u64).max(1) as usize;
        let sample: Vec<_> = (0..count).map(|index| pieces[index * pieces.len() / count].to_vec()).collect();
        if total < self.tokens / 4 {
            notes.push(format!(
                "The calibration text has only {total} tokens. More would give a better model."
            ));
        }
        metadata.set(&format!("minnow.{tool}.calibration_sha256"), &digest(&sample)[..]);
        Ok(sample)
    }
}

/// Names some sequences of tokens, whatever file they were saved in.
pub fn digest<'a>(sequences: impl IntoIterator<Item = &'a Vec<Token>>) -> String {
    let mut hasher = Sha256::new();
    for tokens in sequences {
        hasher.update((tokens.len() as u64).to_le_bytes());
        tokens.iter().for_each(|token| hasher.update(token.to_le_bytes()));
    }
    hex(&hasher.finalize())
}
