//! The structure of a reply: optional reasoning, then an answer, then tool calls.
//!
//! One [`ReplyFormat`] both writes the grammar for constrained decoding and parses the generated text, so the two
//! agree.

use minnow_engine::{Result, ensure, error, generation::Constraint};
use serde_json::Value;

use super::{
    ChatStyle,
    style::ANSWER_TAGS,
    tools::{PartialToolCall, Tool, ToolCallFormat, Tools, split_at_marker},
};
use crate::{
    OutputConstraint, Request,
    decode::constraint::lark::{LarkBuilder, literal},
};

#[derive(Debug, Default)]
pub struct Sections<'a> {
    pub reasoning: &'a str,
    pub text: &'a str,
    pub calls: Vec<PartialToolCall>,
    /// Whether the grammar, if there is one, allows nearly any text next.
    pub is_permissive: bool,
}

#[derive(Default)]
pub struct ReplyFormat {
    /// The tags that open and close reasoning, if the reply may start with reasoning.
    reasoning: Option<[&'static str; 2]>,
    /// Whether the prompt already ends with the opening tag.
    starts_in_reasoning: bool,
    /// Whether the answer may be between [`ANSWER_TAGS`].
    wraps_answer: bool,
    calls: Option<(&'static ToolCallFormat, Tools)>,
    pub constraint: Option<OutputConstraint>,
}

impl ReplyFormat {
    /// `style` is `None` for a plain prompt. `prompt_end` is the text of the prompt's last few tokens.
    pub fn new(request: &Request, style: Option<ChatStyle>, prompt_end: &str) -> Result<Self> {
        let constraint = request.constraint.clone();
        let Some(ChatStyle { reasoning, has_reasoning, wraps_answer, format, .. }) = style else {
            return Ok(Self { constraint, ..Self::default() });
        };
        let starts_in_reasoning = prompt_end.trim_end().ends_with(reasoning[0]);
        let is_closed = prompt_end.trim_end().ends_with(reasoning[1]) || request.thinking == Some(false);
        let may_reason = starts_in_reasoning || !request.is_constrained() || (has_reasoning && !is_closed);
        let tools = request.tools.clone().filter(|tools| !tools.callable().is_empty());
        ensure!(
            constraint.is_none()
                || format.between.is_some()
                || tools.as_ref().is_none_or(|tools| tools.is_required),
            InvalidArgument,
            "this model's tool calls are plain JSON, so a schema, regex or grammar needs toolChoice \"none\""
        );
        Ok(Self {
            reasoning: may_reason.then_some(reasoning),
            starts_in_reasoning,
            wraps_answer: wraps_answer && request.thinking == Some(true) && !request.is_constrained(),
            calls: tools.map(|tools| (format, tools)),
            constraint,
        })
    }

    /// Whether the reply has an answer that may be any text.
    fn has_free_text(&self) -> bool {
        self.constraint.is_none() && self.calls.as_ref().is_none_or(|(_, tools)| !tools.is_required)
    }

    /// The grammar for a [`GrammarCompiler`](crate::GrammarCompiler). Only for a request that [is
    /// constrained](Request::is_constrained).
    pub fn grammar(&self) -> Result<String> {
        let mut lark = LarkBuilder::default();
        let mut bodies = Vec::new();
        let opener = self
            .reasoning
            .filter(|_| !self.starts_in_reasoning)
            .map(|[opener, _]| format!("/\\s{{0,2}}/ {}", literal(opener)));
        if let Some((format, tools)) = &self.calls {
            let calls = format.rules(&mut lark, tools)?;
            let start = literal(format.opener);
            let preludes = Some(literal(format.prelude)).filter(|_| !format.prelude.is_empty());
            let is_anywhere = self.has_free_text() && format.between.is_some();
            if self.has_free_text() {
                // Text must not start as one of the other sections does, or the two could not be told apart.
                let others = opener
                    .iter()
                    .cloned()
                    .chain(preludes.clone())
                    .chain((!is_anywhere).then(|| start.clone()));
                let exclusions: String = others.map(|other| format!(" & ~({other} ANY)")).collect();
                let text = lark.terminal(&format!("ANY{exclusions}"));
                if is_anywhere {
                    bodies.push(format!("{} {calls}", lark.lazy(&format!("{text} {start}"))));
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
        let is_required = self.calls.as_ref().is_some_and(|(_, tools)| tools.is_required);
        let answer = match self.constraint.as_ref().filter(|_| !is_required) {
            Some(OutputConstraint::Schema(answer)) => {
                lark.add_schema(&answer.schema, None);
                bodies.push(lark.json(""));
                None
            }
            Some(OutputConstraint::Regex(regex)) => Some(("regex", regex)),
            Some(OutputConstraint::Grammar(text)) => Some(("grammar", text)),
            None => None,
        };
        bodies.extend(answer.map(|_| "@answer".into()));
        let body = lark.alternatives(bodies);
        let thought = self.reasoning.map_or(String::new(), |[_, closer]| {
            let thought = lark.lazy(&format!("{} ANY {}", opener.as_deref().unwrap_or(""), literal(closer)));
            let gap = if self.has_free_text() { "" } else { "/\\n{1,2}/?" };
            format!("({thought} {gap}){}", if self.starts_in_reasoning { "" } else { "?" })
        });
        let mut grammar = lark.finish(&format!("{thought} {body}"));
        answer.into_iter().for_each(|(kind, text)| grammar[kind] = text[..].into());
        Ok(grammar.to_string())
    }

    /// The index in the grammar of a tool's schema, or else of the answer's, which comes after them.
    fn schema_index(&self, tool: Option<&str>) -> usize {
        let tools: &[Tool] = self.calls.as_ref().map_or(&[], |(_, tools)| tools.callable());
        tools.iter().position(|other| Some(&other.name[..]) == tool).unwrap_or(tools.len())
    }

    /// Shows the constraint the JSON that is being written, if any is.
    pub fn observe(&self, sections: &Sections, constraint: &mut dyn Constraint) {
        match (sections.calls.last(), &self.constraint) {
            (Some(call), _) => constraint.observe_json(self.schema_index(Some(&call.name)), &call.arguments),
            (None, Some(OutputConstraint::Schema(_))) => {
                constraint.observe_json(self.schema_index(None), sections.text)
            }
            _ => {}
        }
    }

    /// Parses and validates a tool's arguments, or else the answer.
    pub fn read_json(
        &self,
        tool: Option<&str>,
        json: &str,
        constraint: &mut Option<Box<dyn Constraint>>,
    ) -> Result<Value> {
        let value = serde_json::from_str(json)
            .map_err(|cause| error!(Schema, "the reply's JSON cannot be read ({cause}): {json}"))?;
        constraint
            .iter_mut()
            .try_for_each(|constraint| constraint.validate_json(self.schema_index(tool), json))?;
        Ok(value)
    }

    /// Splits the text generated so far. Until it `is_complete`, any ending that could still become a tag is
    /// held back.
    pub fn parse<'a>(&self, mut rest: &'a str, is_complete: bool) -> Sections<'a> {
        let mut sections = Sections { is_permissive: self.has_free_text(), ..Sections::default() };
        let mut has_reasoned = false;
        if let Some([opener, closer]) = self.reasoning {
            let indent = rest.char_indices().take(2).take_while(|(_, ch)| ch.is_whitespace());
            let start = &rest[indent.last().map_or(0, |(at, ch)| at + ch.len_utf8())..];
            if let Some(thought) =
                if self.starts_in_reasoning { Some(rest) } else { start.strip_prefix(opener) }
            {
                let (before, after) = split_at_marker(thought, closer);
                sections.reasoning = if is_complete && after.is_none() { thought } else { before }.trim();
                let Some(after) = after else { return Sections { is_permissive: true, ..sections } };
                rest = after.strip_prefix("\n\n").or(after.strip_prefix('\n')).unwrap_or(after);
                has_reasoned = true;
            } else if opener.starts_with(start) && !is_complete {
                return sections;
            }
        }
        sections.text = rest;
        if let Some((format, tools)) = &self.calls {
            let (text, calls) = if self.has_free_text() && format.between.is_some() {
                split_at_marker(rest, format.opener)
            } else {
                let start = rest.strip_prefix(format.prelude).unwrap_or(rest);
                let may_be_call = format.opener.starts_with(start) || format.prelude.starts_with(rest);
                (
                    if may_be_call || start.starts_with(format.opener) { "" } else { rest },
                    start.strip_prefix(format.opener),
                )
            };
            if calls.is_some() || !is_complete {
                sections.text = if self.has_free_text() { text.trim_end() } else { text };
            }
            sections.is_permissive &= calls.is_none() && (format.between.is_some() || !text.is_empty());
            sections.calls = calls.map_or(Vec::new(), |calls| format.parse(calls, tools.callable()));
        }
        if has_reasoned && self.has_free_text() {
            sections.text = sections.text.trim_start();
        }
        if self.wraps_answer {
            sections.text = unwrap_answer(sections.text, is_complete);
        }
        sections
    }
}

fn unwrap_answer(text: &str, is_complete: bool) -> &str {
    let [opener, closer] = ANSWER_TAGS;
    let Some(answer) = text.strip_prefix(opener) else {
        return if opener.starts_with(text) && !is_complete { "" } else { text };
    };
    let (before, after) = split_at_marker(answer, closer);
    if is_complete && after.is_none() { answer } else { before }.trim()
}
