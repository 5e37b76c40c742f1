//! Assistant prefill: a prompt that ends inside the assistant's reply, so that the model continues it.

use minnow_engine::{Result, ensure};
use minnow_jinja::{Budget, Text, TextBuilder};

use super::{ChatStyle, Message, template::template_error};

/// Stands in for the answer while the template runs. The prompt is cut where it appears.
const MARKER: &str = "\u{e001}answer\u{e001}";

/// The section of a reply that the model continues, with its text so far.
#[derive(Clone, Copy, Debug)]
pub enum Prefill<'a> {
    Reasoning(&'a str),
    Answer(&'a str),
}

impl<'a> Prefill<'a> {
    /// A reply with reasoning but no content yet is still reasoning.
    pub fn of(messages: &'a [Message]) -> Option<Self> {
        let Message { content, reasoning, .. } = messages.last().filter(|last| last.is_prefix)?;
        Some(match reasoning {
            Some(reasoning) if content.is_empty() => Self::Reasoning(reasoning),
            _ => Self::Answer(content),
        })
    }

    pub fn text(self) -> &'a str {
        let (Self::Reasoning(text) | Self::Answer(text)) = self;
        text
    }

    /// The tag that the section would follow in a reply that the model wrote whole.
    pub fn preceding_tag(self, style: &ChatStyle) -> &'static str {
        style.reasoning[usize::from(matches!(self, Self::Answer(_)))]
    }

    /// The prompt for `messages`, of which this is the last. `render` takes messages, and whether to leave
    /// out the generation prompt.
    ///
    /// An answer is introduced as the template would introduce a finished one, as by transformers'
    /// `continue_final_message`. So reasoning that the generation prompt would open is closed.
    pub fn render(
        self,
        messages: &[Message],
        style: &ChatStyle,
        render: &dyn Fn(&[Message], bool) -> Result<Text>,
    ) -> Result<Text> {
        let earlier = &messages[..messages.len() - 1];
        if let Self::Answer(answer) = self {
            let marked = Message { content: MARKER.into(), ..messages[earlier.len()].clone() };
            let finished = render(&[earlier, &[marked]].concat(), true)?;
            return match finished.rfind(MARKER) {
                Some(end) => join(&finished, end, "", answer),
                // A template for single turns shows no reply.
                None => render(earlier, false).and_then(|prompt| join(&prompt, prompt.len(), "", answer)),
            };
        }
        let prompt = render(earlier, false)?;
        let [opener, closer] = style.reasoning;
        ensure!(
            !prompt.trim_end().ends_with(closer),
            InvalidArgument,
            "the prefix has only reasoning, but the chat template has turned that off; pass thinking: true"
        );
        let opening = match opener {
            _ if prompt.trim_end().ends_with(opener) => String::new(),
            // Mistral's reasoning starts on the line of its tag.
            "[THINK]" => opener.into(),
            _ => format!("{opener}\n"),
        };
        join(&prompt, prompt.len(), &opening, self.text())
    }
}

/// `prompt` up to `end`, then `markup`, and then `input` exactly as it is, where a template might trim it.
fn join(prompt: &Text, end: usize, markup: &str, input: &str) -> Result<Text> {
    let budget = Budget::new(usize::MAX);
    let mut builder = TextBuilder::new(&budget);
    builder
        .push_slice(prompt, &prompt[..end])
        .and_then(|()| builder.push_literal(markup))
        .and_then(|()| builder.push_text(&Text::new(input, true)))
        .map_err(template_error)?;
    Ok(builder.text)
}
