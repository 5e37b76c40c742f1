//! Renders a conversation with a Jinja template, as Hugging Face's `apply_chat_template` does.

use minijinja::{Environment, ErrorKind, Value, syntax::SyntaxConfig};
use minnow_engine::{Error, Result, Token, error, tokenizer::Tokenizer};

/// Instructions that a template may run: this many, and as many again for every 100 messages.
const FUEL: u64 = 5_000_000;
const NAME: &str = "chat";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Message {
    pub role: String,
    pub content: String,
}

pub struct ChatTemplate(Environment<'static>);

fn template_error(cause: minijinja::Error) -> Error {
    match cause.kind() {
        ErrorKind::OutOfFuel => {
            error!(Template, "the chat template ran for too long; pass another as chatTemplate")
        }
        _ => error!(Template, "the chat template failed: {cause}"),
    }
}

impl ChatTemplate {
    pub fn new(source: &str) -> Result<Self> {
        let mut environment = Environment::new();
        let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build();
        environment.set_syntax(syntax.map_err(template_error)?);
        environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.set_recursion_limit(100);
        environment.add_function("raise_exception", |message: String| -> std::result::Result<(), _> {
            Err(minijinja::Error::new(ErrorKind::InvalidOperation, message))
        });
        // Templates ask this of `tools`, and Python's `None` is not iterable.
        environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
        environment.add_template_owned(NAME, without_generation_tags(source)).map_err(template_error)?;
        Ok(Self(environment))
    }

    /// The prompt for the assistant's next turn. `ends` are the texts of BOS and EOS.
    pub fn render(
        &mut self,
        messages: &[Message],
        ends: [&str; 2],
        thinking: Option<bool>,
        unix_ms: f64,
    ) -> Result<String> {
        let message =
            |Message { role, content }: &Message| Value::from_pairs([("role", role), ("content", content)]);
        let mut context = vec![
            ("messages", messages.iter().map(message).collect()),
            ("add_generation_prompt", true.into()),
            ("bos_token", ends[0].into()),
            ("eos_token", ends[1].into()),
            ("tools", Value::from(())),
            ("documents", Value::from(())),
            ("strftime_now", Value::from_function(move |format: &str| strftime(format, unix_ms))),
        ];
        context.extend(thinking.map(|thinking| ("enable_thinking", thinking.into())));
        self.0.set_fuel(Some(FUEL * (1 + messages.len() as u64 / 100)));
        let template = self.0.get_template(NAME);
        template.and_then(|template| template.render(Value::from_pairs(context))).map_err(template_error)
    }

    /// Renders and tokenizes. Only the template's own text can give control tokens.
    pub fn encode(
        &mut self,
        tokenizer: &Tokenizer,
        messages: &[Message],
        thinking: Option<bool>,
        unix_ms: f64,
    ) -> Result<Vec<Token>> {
        let guard = tokenizer.guard(messages.iter().map(|message| message.content.as_str()))?;
        let protect = |message: &Message| Message {
            role: message.role.clone(),
            content: guard.protect(&message.content, minnow_engine::tokenizer::Caution::Joining),
        };
        let messages: Vec<_> = messages.iter().map(protect).collect();
        let [bos, eos] = [tokenizer.bos, tokenizer.eos].map(|token| {
            token.map(|token| String::from_utf8_lossy(tokenizer.piece(token))).unwrap_or_default()
        });
        let text = self.render(&messages, [&bos, &eos], thinking, unix_ms)?;
        Ok(tokenizer.encode_guarded(&text, Some(&guard)))
    }
}

/// `{% generation %}` marks text for training and prints its body. An `if` does the same, and trims alike.
fn without_generation_tags(source: &str) -> String {
    let rewrite = |tag: &str| {
        let inside = tag.split_once("%}").map_or("", |(inside, _)| inside);
        match inside.trim_matches(|letter: char| letter.is_whitespace() || matches!(letter, '-' | '+')) {
            "generation" => tag.replacen("generation", "if true", 1),
            "endgeneration" => tag.replacen("endgeneration", "endif", 1),
            _ => tag.to_owned(),
        }
    };
    source.split("{%").map(rewrite).collect::<Vec<_>>().join("{%")
}

/// The directives that templates use, in UTC.
fn strftime(format: &str, unix_ms: f64) -> std::result::Result<String, minijinja::Error> {
    const MONTHS: &str =
        "January February March April May June July August September October November December";
    const WEEKDAYS: &str = "Thursday Friday Saturday Sunday Monday Tuesday Wednesday";
    let seconds = (unix_ms / 1000.0) as u64;
    let (year, month, day) = civil_date(seconds / 86_400);
    let name = |names: &'static str, index: u64| names.split(' ').nth(index as usize).unwrap_or(names);
    let (month_name, weekday) = (name(MONTHS, month - 1), name(WEEKDAYS, seconds / 86_400 % 7));
    let (mut out, mut letters) = (String::new(), format.chars());
    while let Some(letter) = letters.next() {
        if letter != '%' {
            out.push(letter);
            continue;
        }
        let two_digits = |number: u64| format!("{number:02}");
        out += &match letters.next() {
            Some('Y') => year.to_string(),
            Some('y') => two_digits(year % 100),
            Some('m') => two_digits(month),
            Some('d') => two_digits(day),
            Some('H') => two_digits(seconds / 3600 % 24),
            Some('M') => two_digits(seconds / 60 % 60),
            Some('S') => two_digits(seconds % 60),
            Some('B') => month_name.into(),
            Some('b') => month_name[..3].into(),
            Some('A') => weekday.into(),
            Some('a') => weekday[..3].into(),
            Some('%') => "%".into(),
            _ => {
                return Err(minijinja::Error::new(
                    ErrorKind::InvalidOperation,
                    format!("cannot format a date as {format}"),
                ));
            }
        };
    }
    Ok(out)
}

/// The year, month and day that are `days` after the start of 1970.
fn civil_date(mut days: u64) -> (u64, u64, u64) {
    let (mut year, mut month) = (1970u64, 1);
    loop {
        let is_leap = year.is_multiple_of(4) && (!year.is_multiple_of(100) || year.is_multiple_of(400));
        let length = match month {
            2 => 28 + u64::from(is_leap),
            4 | 6 | 9 | 11 => 30,
            _ => 31,
        };
        if days < length {
            return (year, month, days + 1);
        }
        days -= length;
        (year, month) = (year + month / 12, month % 12 + 1);
    }
}
