//! The runtime's errors name options as the npm package does. Other front ends, such as the OpenAI API and the
//! command line, rewrite them in their callers' terms.

use minnow_engine::Error;

/// Replaces the first text of each pair with the second, where it stands as whole words. The first pair that
/// fits is used. Quoted text and paths are the caller's own, and stay as they are.
pub fn rename_options(error: Error, names: &[(&str, &str)]) -> Error {
    let mut message = String::new();
    let mut rest = &error.message[..];
    let mut is_quoted = false;
    while let Some(next) = rest.chars().next() {
        let starts_word = !is_quoted && (message.is_empty() || message.ends_with([' ', '(']));
        let renamed = |&(old, new)| Some((new, rest.strip_prefix(old).filter(|after| ends_word(after))?));
        if starts_word && let Some((new, after)) = names.iter().find_map(renamed) {
            message.push_str(new);
            rest = after;
            continue;
        }
        let length = if is_quoted && (rest.starts_with("\\\"") || rest.starts_with("\\\\")) {
            2
        } else {
            next.len_utf8()
        };
        is_quoted ^= next == '"';
        message.push_str(&rest[..length]);
        rest = &rest[length..];
    }
    Error { message, ..error }
}

fn ends_word(after: &str) -> bool {
    after.is_empty() || after.starts_with([' ', ',', ';', ':', ')', '['])
}
