//! Finds the text that a grammar forces next, such as a key and the punctuation around it.
//!
//! It only proposes draft tokens, so it may guess: it looks at printable ASCII alone, and takes the optional space
//! after a JSON comma or colon if the reply has not yet left one out. llguidance's own search has no bound on
//! its length.

use llguidance::{Matcher, toktrie::TokTrie};

/// More than fits in one step's draft tokens.
const MAX_BYTES: usize = 96;

/// `json` is the JSON so far, if the reply is in the middle of some.
pub fn forced_text(matcher: &mut Matcher, trie: &TokTrie, json: Option<&str>) -> String {
    let is_compact = json
        .and_then(|json| json.split_once("\":")?.1.chars().next())
        .is_some_and(|after_colon| after_colon != ' ');
    let next_byte = |matcher: &mut Matcher, last: Option<u8>| {
        let follows_separator = json.is_some() && matches!(last, Some(b',' | b':'));
        let first = if follows_separator && is_compact { b'!' } else { b' ' };
        let mut allowed = (first..=b'~').filter_map(|byte| {
            let token = trie.token_id(&[byte])?;
            (matcher.validate_tokens(&[token]).ok()? == 1).then_some((byte, token))
        });
        let (byte, token) = allowed.next()?;
        ((follows_separator && byte == b' ') || allowed.next().is_none()).then_some((byte, token))
    };

    let mut text = String::new();
    let mut next = next_byte(matcher, json.and_then(|json| json.bytes().last()));
    // Most tokens have no forced text after them, and need no copy of the matcher.
    let Some(mut ahead) = next.map(|_| matcher.clone()) else { return text };
    while let Some((byte, token)) = next.filter(|_| text.len() < MAX_BYTES) {
        text.push(byte.into());
        let can_go_on = ahead.consume_token(token).is_ok() && !ahead.is_stopped();
        next = can_go_on.then(|| next_byte(&mut ahead, Some(byte))).flatten();
    }
    // A space with nothing forced after it may well be inside a string.
    if text == " " { String::new() } else { text }
}
