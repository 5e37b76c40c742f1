//! Rewrites a conversation that a chat template cannot take, such as one with a system message for Gemma 2.
//!
//! A template says what it cannot take only by failing, or by leaving text out. So the repairs are tried on
//! top of one another, mildest first, until the conversation renders whole.

use minnow_engine::{Result, random::Random};
use minnow_jinja::Text;

use super::{
    Message,
    history::{HasRole, count_system_messages},
    message::call_id,
    template::is_too_costly,
};

const REPAIRS: [fn(&mut Vec<Message>); 11] = [
    rename_developer,
    merge_leading_system,
    turn_later_system_into_user,
    replace_call_ids,
    drop_empty_replies,
    merge_repeated_roles,
    start_with_user,
    drop_reasoning_beside_calls,
    split_parallel_calls,
    reply_to_tool_results,
    merge_system_into_user,
];

/// Renders `messages` as they are if the template takes them, and otherwise repaired. If no repair helps, the
/// outcome is that of the conversation with the fewest.
pub fn render_repaired(messages: &[Message], render: &dyn Fn(&[Message]) -> Result<Text>) -> Result<Text> {
    let keeps_system = |text: &Text, repairs: &[fn(&mut Vec<Message>)]| {
        let later = messages.get(1..).unwrap_or_default();
        let is_plainly_there = !later.iter().any(HasRole::is_system)
            && messages.first().is_none_or(|first| match first.role() {
                "system" => text.contains(first.content.trim()),
                _ => !first.is_system(),
            });
        is_plainly_there || renders_system_markers(messages, repairs, render)
    };
    let mut best = match render(messages) {
        Ok(text) if keeps_system(&text, &[]) => return Ok(text),
        Err(error) if is_too_costly(&error) => return Err(error),
        other => other,
    };
    let mut repaired = messages.to_vec();
    for (index, repair) in REPAIRS.iter().enumerate() {
        let before = repaired.clone();
        repair(&mut repaired);
        match (repaired != before).then(|| render(&repaired)) {
            Some(Ok(text)) if keeps_system(&text, &REPAIRS[..=index]) => return Ok(text),
            Some(Ok(text)) => best = best.or(Ok(text)),
            _ => {}
        }
    }
    best
}

/// Whether the template shows every system message. Many skip a role that they do not know, or keep only one
/// system message. They may also edit the text, so a marker stands in for it.
fn renders_system_markers(
    messages: &[Message],
    repairs: &[fn(&mut Vec<Message>)],
    render: &dyn Fn(&[Message]) -> Result<Text>,
) -> bool {
    const MARK: char = '\u{e000}';
    let mut marked = messages.to_vec();
    let mut count = 0;
    for message in marked.iter_mut().filter(|message| !message.content.is_empty()) {
        message.content = if message.is_system() { format!("{MARK}{count}{MARK}") } else { "text".into() };
        message.images.clear();
        count += usize::from(message.is_system());
    }
    repairs.iter().for_each(|repair| repair(&mut marked));
    let mut is_shown = vec![false; count];
    for part in render(&marked).iter().flat_map(|text| text.split(MARK).skip(1).step_by(2)) {
        part.parse()
            .ok()
            .and_then(|index: usize| is_shown.get_mut(index))
            .into_iter()
            .for_each(|it| *it = true);
    }
    !is_shown.contains(&false)
}

/// Appends `later` to `earlier`, as a paragraph.
fn merge(earlier: &mut Message, later: &mut Message) {
    if !earlier.content.is_empty() && !later.content.is_empty() {
        earlier.content += "\n\n";
    }
    later.images.iter_mut().for_each(|image| image.offset += earlier.content.len());
    earlier.images.append(&mut later.images);
    earlier.content += &later.content;
    earlier.reasoning = later.reasoning.take();
    earlier.tool_calls.append(&mut later.tool_calls);
}

/// Merges each message into the one before it, where `should_merge(earlier, later)`.
fn merge_where(messages: &mut Vec<Message>, should_merge: &mut dyn FnMut(&Message, &Message) -> bool) {
    messages.dedup_by(|later, earlier| should_merge(earlier, later).then(|| merge(earlier, later)).is_some());
}

#[expect(clippy::ptr_arg, reason = "every repair has one signature")]
fn rename_developer(messages: &mut Vec<Message>) {
    messages.iter_mut().filter(|message| message.is_system()).for_each(|it| it.role = "system".into());
}

fn merge_leading_system(messages: &mut Vec<Message>) {
    let mut is_leading = true;
    merge_where(messages, &mut |earlier, later| {
        is_leading &= earlier.is_system() && later.is_system();
        is_leading
    });
}

/// It stays in place, since it may say "from now on", and since moving it would miss the prefix cache.
#[expect(clippy::ptr_arg, reason = "every repair has one signature")]
fn turn_later_system_into_user(messages: &mut Vec<Message>) {
    messages.iter_mut().skip(1).filter(|message| message.is_system()).for_each(|it| it.role = "user".into());
}

/// Mistral's templates refuse the ids that other providers make.
fn replace_call_ids(messages: &mut Vec<Message>) {
    for message in messages {
        let ids = message.tool_calls.iter_mut().map(|call| &mut call.id).chain(&mut message.tool_call_id);
        for id in ids.filter(|id| id.len() != 9 || !id.bytes().all(|byte| byte.is_ascii_alphanumeric())) {
            let hash = id.bytes().fold(0, |hash, byte| Random::new(hash ^ u64::from(byte)).next_u64());
            *id = call_id(&mut Random::new(hash));
        }
    }
}

/// A reply that was stopped at once leaves one.
fn drop_empty_replies(messages: &mut Vec<Message>) {
    messages.retain(|it| it.role != "assistant" || !it.content.is_empty() || !it.tool_calls.is_empty());
}

fn merge_repeated_roles(messages: &mut Vec<Message>) {
    merge_where(messages, &mut |earlier, later| earlier.role == later.role && later.role != "tool");
}

/// For a conversation that opens with the assistant's greeting, or that has only a system message.
fn start_with_user(messages: &mut Vec<Message>) {
    let first = count_system_messages(messages);
    if messages.get(first).is_none_or(|message| message.role != "user") {
        messages.insert(first, Message::new("user", ""));
    }
}

/// gpt-oss has one place for both the reasoning and the text that come before a call.
#[expect(clippy::ptr_arg, reason = "every repair has one signature")]
fn drop_reasoning_beside_calls(messages: &mut Vec<Message>) {
    let has_both = |message: &&mut Message| !message.tool_calls.is_empty() && !message.content.is_empty();
    messages.iter_mut().filter(has_both).for_each(|message| message.reasoning = None);
}

/// Llama 3 takes one call in a message. Each is followed by its own result.
fn split_parallel_calls(messages: &mut Vec<Message>) {
    let mut rest = std::mem::take(messages).into_iter().peekable();
    while let Some(mut message) = rest.next() {
        if message.tool_calls.len() < 2 {
            messages.push(message);
            continue;
        }
        let mut results: Vec<_> = std::iter::from_fn(|| rest.next_if(|next| next.role == "tool")).collect();
        for call in std::mem::take(&mut message.tool_calls) {
            let answers = |result: &Message| result.tool_call_id.as_ref().is_none_or(|id| *id == call.id);
            let result = results.iter().position(answers).map(|index| results.remove(index));
            // The first call keeps the message's text.
            let text = std::mem::replace(&mut message, Message::new("assistant", ""));
            messages.push(Message { tool_calls: vec![call], ..text });
            messages.extend(result);
        }
        messages.append(&mut results);
    }
}

/// Where roles must alternate, a user cannot speak straight after a tool. The reply between them is a space,
/// since some templates refuse an empty one.
fn reply_to_tool_results(messages: &mut Vec<Message>) {
    for message in std::mem::take(messages) {
        if message.role == "user" && messages.last().is_some_and(|last| last.role == "tool") {
            messages.push(Message::new("assistant", " "));
        }
        messages.push(message);
    }
}

fn merge_system_into_user(messages: &mut Vec<Message>) {
    messages.iter_mut().filter(|message| message.is_system()).for_each(|it| it.role = "user".into());
    merge_repeated_roles(messages);
}
