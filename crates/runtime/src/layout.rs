//! The sections of a reply: reasoning, an answer and tool calls. One layout both makes the grammar and splits the text.

use minnow_engine::{Result, Token, ensure, generation::Constraint, tokenizer::Tokenizer};
use serde_json::json;

use crate::{
    Request, Shape,
    chat::Style,
    lark::{Lark, literal},
    tools::{Call, Format, Tools, before_marker},
};

/// Makes constraints from grammars. It is apart from the runtime because of its size.
pub trait Compiler {
    /// `grammar` is JSON: a `frame` in Lark's syntax, whose `@answer` is the `regex` or `grammar` beside it.
    /// `vocabulary` is always the same, and gives what [`vocabulary`] does.
    fn compile(&mut self, grammar: &str, vocabulary: &dyn Fn() -> Vec<u8>) -> Result<Box<dyn Constraint>>;
}

/// For each token, a byte for its kind (0 text, 1 end, 2 other control), a byte for its length, and its bytes.
/// `markers` count as text.
pub fn vocabulary(tokenizer: &Tokenizer, markers: &[Token]) -> Vec<u8> {
    let mut bytes = Vec::new();
    for token in 0..tokenizer.len() as Token {
        let piece = Some(tokenizer.piece(token)).filter(|piece| piece.len() < 256).unwrap_or_default();
        bytes.push(match tokenizer.is_control(token) && !markers.contains(&token) {
            _ if tokenizer.end_tokens().contains(&token) => 1,
            true => 2,
            false => 0,
        });
        bytes.push(piece.len() as u8);
        bytes.extend(piece);
    }
    bytes
}

#[derive(Debug, Default)]
pub struct Sections<'a> {
    pub reasoning: &'a str,
    pub text: &'a str,
    pub calls: Vec<Call>,
    /// Whether the grammar, if there is one, allows nearly any text next.
    pub is_free: bool,
}

#[derive(Default)]
pub struct Layout {
    /// What opens and closes reasoning, if the reply may start with it.
    reasoning: Option<[&'static str; 2]>,
    /// Whether the prompt has opened it.
    is_open: bool,
    calls: Option<(&'static Format, Tools)>,
    pub shape: Option<Shape>,
}

impl Layout {
    /// A reply to messages has a `style`. `prompt_end` is the text of the prompt's last few tokens.
    pub fn new(request: &Request, style: Option<Style>, prompt_end: &str) -> Result<Self> {
        let shape = request.shape.clone();
        let Some(Style { reasoning, reasons, format, .. }) = style else {
            return Ok(Self { shape, ..Self::default() });
        };
        let is_open = prompt_end.trim_end().ends_with(reasoning[0]);
        let is_closed = prompt_end.trim_end().ends_with(reasoning[1]) || request.thinking == Some(false);
        let may_reason = is_open || !request.is_constrained() || (reasons && !is_closed);
        let tools = request.tools.clone().filter(|tools| !tools.callable().is_empty());
        ensure!(
            shape.is_none()
                || format.between.is_some()
                || tools.as_ref().is_none_or(|tools| tools.is_required),
            InvalidArgument,
            "this model's tool calls are plain JSON, so a shaped answer needs toolChoice \"none\""
        );
        Ok(Self {
            reasoning: may_reason.then_some(reasoning),
            is_open,
            calls: tools.map(|tools| (format, tools)),
            shape,
        })
    }

    /// Whether the reply has an answer that may be any text.
    fn has_free_text(&self) -> bool {
        self.shape.is_none() && self.calls.as_ref().is_none_or(|(_, tools)| !tools.is_required)
    }

    /// For a request that [is constrained](Request::is_constrained).
    pub fn grammar(&self) -> Result<String> {
        let (mut lark, mut grammar, mut bodies) = (Lark::default(), json!({}), Vec::new());
        let opener = self
            .reasoning
            .filter(|_| !self.is_open)
            .map(|[opener, _]| format!("/\\s{{0,2}}/ {}", literal(opener)));
        let is_required = self.calls.as_ref().is_some_and(|(_, tools)| tools.is_required);
        match self.shape.as_ref().filter(|_| !is_required) {
            Some(Shape::Schema(schema)) => bodies.push(lark.json(schema)?),
            Some(Shape::Regex(regex)) => grammar["regex"] = regex[..].into(),
            Some(Shape::Grammar(text)) => grammar["grammar"] = text[..].into(),
            None => {}
        }
        bodies.extend((grammar != json!({})).then(|| "@answer".into()));
        if let Some((format, tools)) = &self.calls {
            let (calls, start) = (format.rules(&mut lark, tools)?, literal(format.opener));
            let preludes = Some(literal(format.prelude)).filter(|_| !format.prelude.is_empty());
            let is_anywhere = self.has_free_text() && format.between.is_some();
            if self.has_free_text() {
                // Text must not start as one of the other sections does, or the two could not be told apart.
                let others = opener
                    .iter()
                    .cloned()
                    .chain(preludes.clone())
                    .chain((!is_anywhere).then(|| start.clone()));
                let unlike: String = others.map(|other| format!(" & ~({other} ANY)")).collect();
                let text = lark.terminal(&format!("ANY{unlike}"));
                if is_anywhere {
                    bodies.push(format!("{} {calls}", lark.shortest(&format!("{text} {start}"))));
                }
                bodies.push(text);
            }
            if !is_anywhere {
                bodies.push(format!(
                    "{} {start} {calls}",
                    preludes.map_or(String::new(), |prelude| prelude + "?")
                ));
            }
        }
        let body = lark.any(bodies);
        let thought = self.reasoning.map_or(String::new(), |[_, closer]| {
            let thought =
                lark.shortest(&format!("{} ANY {}", opener.as_deref().unwrap_or(""), literal(closer)));
            let gap = if self.has_free_text() { "" } else { "/\\n{1,2}/?" };
            format!("({thought} {gap}){}", if self.is_open { "" } else { "?" })
        });
        grammar["frame"] = lark.finish(&format!("{thought} {body}")).into();
        Ok(grammar.to_string())
    }

    /// Until the text `is_whole`, whatever could still turn out to be markup is held back.
    pub fn split<'a>(&self, mut rest: &'a str, is_whole: bool) -> Sections<'a> {
        let mut sections = Sections { is_free: self.has_free_text(), ..Sections::default() };
        let mut has_reasoned = false;
        if let Some([opener, closer]) = self.reasoning {
            let indent = rest.char_indices().take(2).take_while(|(_, letter)| letter.is_whitespace());
            let start = &rest[indent.last().map_or(0, |(at, letter)| at + letter.len_utf8())..];
            if let Some(thought) = if self.is_open { Some(rest) } else { start.strip_prefix(opener) } {
                let (before, after) = before_marker(thought, closer);
                sections.reasoning = if is_whole && after.is_none() { thought } else { before }.trim();
                let Some(after) = after else { return Sections { is_free: true, ..sections } };
                (rest, has_reasoned) =
                    (after.strip_prefix("\n\n").or(after.strip_prefix('\n')).unwrap_or(after), true);
            } else if opener.starts_with(start) && !is_whole {
                return sections;
            }
        }
        sections.text = rest;
        if let Some((format, tools)) = &self.calls {
            let (text, calls) = if self.has_free_text() && format.between.is_some() {
                before_marker(rest, format.opener)
            } else {
                let start = rest.strip_prefix(format.prelude).unwrap_or(rest);
                let may_be_call = format.opener.starts_with(start) || format.prelude.starts_with(rest);
                (
                    if may_be_call || start.starts_with(format.opener) { "" } else { rest },
                    start.strip_prefix(format.opener),
                )
            };
            if calls.is_some() || !is_whole {
                sections.text = if self.has_free_text() { text.trim_end() } else { text };
            }
            sections.is_free &= calls.is_none() && (format.between.is_some() || !text.is_empty());
            sections.calls = calls.map_or(Vec::new(), |calls| format.read(calls, tools.callable()));
        }
        if has_reasoned && self.has_free_text() {
            sections.text = sections.text.trim_start();
        }
        sections
    }
}
