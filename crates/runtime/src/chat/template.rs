//! Renders a conversation with a Jinja chat template, as Hugging Face's `apply_chat_template` does.

use std::borrow::Cow;

use minnow_engine::{Error, Result, Token, error, tokenizer::Tokenizer};
use minnow_jinja::{self as jinja, Budget, ErrorKind, Template, Text, Value};
use serde_json::{Value as Json, json};

use super::{
    ChatStyle, Message, Prefill, content::template_parts, placeholders::ShownPictures, prompt::with_bos,
    repair::render_repaired, template_values::ValueConverter,
};
use crate::{Request, decode::vision::Vision};

/// A template's budget is this base, plus an amount for each message and each byte of input. Real templates
/// scan all the messages once for each message, and copy a text many times.
const BASE_BUDGET: usize = 64 << 20;
const BUDGET_PER_MESSAGE: usize = 256 << 10;
const BUDGET_PER_INPUT_BYTE: usize = 128;
const MAX_BUDGET: usize = 1 << 30;

/// The names of the switch for reasoning. Granite's and DeepSeek's templates read the second.
const THINKING_VARIABLES: [&str; 2] = ["enable_thinking", "thinking"];

/// Many RWKV files hold only the name `rwkv-world`, for a template that llama.cpp has built in.
const RWKV_WORLD: &str = "{% for m in messages %}{{ m.role | capitalize }}: {{ m.content | trim }}\n\n\
                          {% endfor %}{% if add_generation_prompt %}Assistant:{% endif %}";

const TOO_COSTLY: &str = "it ran for too long or used too much memory; pass another as chatTemplate";

/// A template's input, in the JSON formats that transformers takes.
#[derive(Clone, Copy, Debug, Default)]
pub struct Conversation<'a> {
    pub messages: &'a [Json],
    pub tools: Option<&'a [Json]>,
    pub thinking: Option<bool>,
    pub unix_ms: f64,
    /// Whether to end at the last message, as training data does. It is the opposite of
    /// `add_generation_prompt`.
    pub is_finished: bool,
}

pub struct ChatTemplate {
    template: Template,
    /// Kept to find the special tokens that the template uses, which a message must not be able to inject.
    source: String,
    pub(crate) style: ChatStyle,
}

impl ChatTemplate {
    pub fn new(source: &str) -> Result<Self> {
        let source = if source == "rwkv-world" { RWKV_WORLD } else { source };
        let template = jinja::parse(source).map_err(template_error)?;
        let mut template = Self { template, source: source.into(), style: ChatStyle::of(source) };
        template.style.needs_parts = source.contains("image") && template.needs_parts();
        Ok(template)
    }

    fn needs_parts(&self) -> bool {
        const MARK: &str = "\u{e000}";
        let shows = |content: Json| {
            let messages = [json!({ "role": "user", "content": content })];
            let conversation = Conversation { messages: &messages, ..Conversation::default() };
            self.render_text(&conversation, ["", ""]).is_ok_and(|text| text.contains(MARK))
        };
        !shows(MARK.into()) && shows(template_parts(MARK, &[]))
    }

    /// The prompt for the assistant's next turn. `bos_eos` holds the text of the BOS and EOS tokens.
    pub fn render(&self, conversation: &Conversation, bos_eos: [&str; 2]) -> Result<String> {
        self.render_text(conversation, bos_eos).map(|text| String::from(&text[..]))
    }

    fn render_text(&self, conversation: &Conversation, bos_eos: [&str; 2]) -> Result<Text> {
        let mut converter = ValueConverter::default();
        let mut context = vec![
            ("messages", converter.messages(conversation.messages)?),
            (
                "tools",
                conversation
                    .tools
                    .map_or(Ok(Value::None), |tools| converter.list(tools))
                    .map_err(template_error)?,
            ),
            ("documents", Value::None),
            ("add_generation_prompt", Value::Bool(!conversation.is_finished)),
            ("bos_token", Value::text(bos_eos[0], false)),
            ("eos_token", Value::text(bos_eos[1], false)),
        ];
        if let Some(thinking) = conversation.thinking {
            context.extend(THINKING_VARIABLES.map(|name| (name, Value::Bool(thinking))));
        }
        let units = BASE_BUDGET
            .saturating_add(conversation.messages.len().saturating_mul(BUDGET_PER_MESSAGE))
            .saturating_add(converter.bytes.saturating_mul(BUDGET_PER_INPUT_BYTE));
        jinja::render(&self.template, &context, conversation.unix_ms, &Budget::new(units.min(MAX_BUDGET)))
            .map_err(template_error)
    }

    /// The text of `messages`, with the tools and the thinking that `request` asks for.
    pub(crate) fn render_messages(
        &self,
        tokenizer: &Tokenizer,
        (messages, request): (&[Message], &Request),
        unix_ms: f64,
        is_finished: bool,
    ) -> Result<Text> {
        let Request { tools, thinking, .. } = request;
        let [bos, eos] = bos_eos(tokenizer);
        let render = |messages: &[Message], is_finished| {
            render_repaired(messages, &|messages| {
                let (messages, tools) =
                    self.style.prepare(messages, tools.as_ref().map_or(&[], |tools| &tools.all));
                let conversation = Conversation {
                    messages: &messages,
                    tools: tools.as_deref(),
                    thinking: *thinking,
                    unix_ms,
                    is_finished,
                };
                self.render_text(&conversation, [&bos, &eos]).or_else(|error| {
                    // A template that was written for tool use may need a list of tools, however short.
                    if tools.is_some() || is_too_costly(&error) {
                        return Err(error);
                    }
                    self.render_text(&Conversation { tools: Some(&[]), ..conversation }, [&bos, &eos])
                        .or(Err(error))
                })
            })
        };
        match Prefill::of(messages).filter(|_| !is_finished) {
            Some(prefill) => prefill.render(messages, &self.style, &render),
            None => render(messages, is_finished),
        }
    }

    /// The tokens of `messages`, with the tools and the thinking that `request` asks for.
    pub fn encode_messages(
        &self,
        tokenizer: &Tokenizer,
        (messages, request): (&[Message], &Request),
        unix_ms: f64,
        is_finished: bool,
    ) -> Result<Vec<Token>> {
        self.encode_with_images(tokenizer, None, (messages, request), unix_ms, is_finished)
    }

    /// The same for a model that may take images.
    pub(crate) fn encode_with_images(
        &self,
        tokenizer: &Tokenizer,
        vision: Option<&Vision>,
        (messages, request): (&[Message], &Request),
        unix_ms: f64,
        is_finished: bool,
    ) -> Result<Vec<Token>> {
        let pictures = ShownPictures::new(messages, &request.pictures, vision)?;
        let text = self.render_messages(tokenizer, (messages, request), unix_ms, is_finished)?;
        Ok(with_bos(tokenizer, self.encode_text(tokenizer, &text, &pictures)?))
    }

    /// Renders and tokenizes.
    pub fn encode_conversation(
        &self,
        tokenizer: &Tokenizer,
        conversation: &Conversation,
    ) -> Result<Vec<Token>> {
        let [bos, eos] = bos_eos(tokenizer);
        self.encode_text(tokenizer, &self.render_text(conversation, [&bos, &eos])?, &ShownPictures::default())
    }

    /// To prevent special token injection, only the template's own text and the standard role names can
    /// produce a control token, or a tag of the template, its tool format or its reasoning.
    fn encode_text(
        &self,
        tokenizer: &Tokenizer,
        text: &Text,
        pictures: &ShownPictures,
    ) -> Result<Vec<Token>> {
        let [bos, eos] = bos_eos(tokenizer);
        let markup = [&self.source[..], &bos, &eos]
            .into_iter()
            .chain(self.style.reasoning)
            .chain(self.style.format.markup())
            .chain(pictures.markup());
        pictures.encode(tokenizer, text, &tokenizer.guard(text, markup)?)
    }
}

fn bos_eos(tokenizer: &Tokenizer) -> [Cow<'_, str>; 2] {
    [tokenizer.bos, tokenizer.eos]
        .map(|token| token.map(|token| String::from_utf8_lossy(tokenizer.piece(token))).unwrap_or_default())
}

/// Whether a template failed by using up its budget.
pub fn is_too_costly(error: &Error) -> bool {
    error.message.ends_with(TOO_COSTLY)
}

pub fn template_error(error: jinja::Error) -> Error {
    let cause = match error.kind() {
        ErrorKind::SourceTooLarge => {
            let limit = jinja::MAX_SOURCE_BYTES >> 10;
            return error!(Template, "the chat template is larger than the limit of {limit} KiB");
        }
        ErrorKind::BudgetExceeded => TOO_COSTLY,
        ErrorKind::Other(message) => message,
    };
    match error.line() {
        Some(line) => error!(Template, "the chat template failed at line {line}: {cause}"),
        None => error!(Template, "{cause}"),
    }
}
