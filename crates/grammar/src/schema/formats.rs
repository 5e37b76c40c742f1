//! The values of `format` that are enforced, each as a pattern. Any other is an annotation.
//!
//! Validators differ on a format's rare forms, such as a leap second or a quoted e-mail address, so these
//! patterns leave such forms out.

const HEX: &str = "[0-9a-fA-F]";
const DATE: &str = concat!(
    r"\d{4}-(?:(?:0[13578]|1[02])-(?:0[1-9]|[12]\d|3[01])|(?:0[469]|11)-(?:0[1-9]|[12]\d|30)|02-(?:0[1-9]|1\d|2[0-8]))",
    r"|(?:\d\d(?:0[48]|[2468][048]|[13579][26])|(?:[02468][048]|[13579][26])00)-02-29"
);
const TIME: &str = r"(?:[01]\d|2[0-3]):[0-5]\d:[0-5]\d(?:\.\d+)?(?:[zZ]|[+-](?:[01]\d|2[0-3]):[0-5]\d)";
const DURATION: &str = r"P(?:\d+W|(?=.)(?:\d+Y)?(?:\d+M)?(?:\d+D)?(?:T(?=.)(?:\d+H)?(?:\d+M)?(?:\d+S)?)?)";
const OCTET: &str = r"(?:25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)";
const LABEL: &str = r"[a-zA-Z\d](?:[a-zA-Z\d-]{0,61}[a-zA-Z\d])?";
const MAILBOX_WORD: &str = r"[\w!#$%&'*+/=?^`{|}~-]+";
const JSON_POINTER: &str = "(?:/(?:[^~/]|~[01])*)*";
const BASE64: &str = r"(?:[a-zA-Z\d+/]{4})*(?:[a-zA-Z\d+/]{2}==|[a-zA-Z\d+/]{3}=)?";
const PORT: &str = r"(?::(?:[1-5]?\d{1,4}|6[0-4]\d{3}|65[0-4]\d\d|655[0-2]\d|6553[0-5]))?";

fn ipv4() -> String {
    format!(r"{OCTET}(?:\.{OCTET}){{3}}")
}

fn ipv6() -> String {
    let group = format!("{HEX}{{1,4}}");
    let groups = |most: usize| match most {
        0 => String::new(),
        _ => format!("(?:{group}(?::{group}){{0,{}}})?", most - 1),
    };
    let shortened: Vec<_> =
        (0..8).map(|before| format!("{}::{}", groups(before), groups(7 - before))).collect();
    format!("(?:{group}(?::{group}){{7}}|::[fF]{{4}}:{}|{})", ipv4(), shortened.join("|"))
}

fn uuid(version: &str, variant: &str) -> String {
    format!("{HEX}{{8}}-{HEX}{{4}}-{version}{HEX}{{3}}-{variant}{HEX}{{3}}-{HEX}{{12}}")
}

/// A URI that a browser's `URL` accepts too. `letters` adds to the characters of its path, query and fragment.
fn uri(letters: &str, may_be_relative: bool) -> String {
    let char_or = |more: &str| format!(r"(?:[\w.~!$&'()*+,;={letters}{more}-]|%{HEX}{{2}})");
    let (segment, path, query) = (char_or(":@"), char_or(":@/"), char_or(":@/?"));
    // `URL` reads a host whose last label is a number as an IPv4 address.
    let host = format!(r"(?:(?:[\w-]+\.)*[a-zA-Z][\w-]*|{}|\[{}\])", ipv4(), ipv6());
    let with_host = format!(r"//(?:[\w.~:-]+@)?{host}{PORT}(?:/{path}*)?");
    let scheme = r"[a-zA-Z][a-zA-Z\d+.-]*:";
    let absolute = format!("{scheme}(?:{with_host}|(?:///|/)?{segment}{path}*)");
    let relative = format!("|{with_host}|/(?:{segment}{path}*)?|{}+(?:/{path}*)?|", char_or("@"));
    format!(r"(?:{absolute}{})(?:\?{query}*)?(?:#{query}*)?", if may_be_relative { &relative } else { "" })
}

/// Regular expressions with up to three levels of groups.
fn regex() -> String {
    let class = r"\[\^?(?:a-z|a-f|A-Z|A-F|[01]-9|\\[dsw.\\\]\[-]|[^\\\]\[-])+-?\]";
    let atom = format!(r"[^\\^$*+?()\[\]{{}}|]|\\[dDsSwWnt\\^$.*+?()\[\]{{}}|/]|{class}");
    let quantifier = r"(?:[*+?]\??|\{\d+,?\}|\{[01],[1-9]\d*\}|\{\d,[1-9]\d+\})?";
    let sequence = |groups: &str| format!("(?:[$^|]|(?:{atom}{groups}){quantifier})*");
    (0..3).fold(sequence(""), |inner, _| sequence(&format!(r"|\((?:\?:)?{inner}\)")))
}

/// The pattern that a string in this format matches.
pub fn pattern_of(format: &str) -> Option<String> {
    const NON_ASCII: &str = r"\u00a1-\ud7ff";
    let pattern = match format {
        "date" => DATE.into(),
        "time" => TIME.into(),
        "date-time" => format!("(?:{DATE})[tT]{TIME}"),
        "duration" => DURATION.into(),
        "email" => {
            let label = r"[a-zA-Z\d]+(?:-+[a-zA-Z\d]+)*";
            format!(r"{MAILBOX_WORD}(?:\.{MAILBOX_WORD})*@{label}(?:\.{label})+")
        }
        "idn-email" => r"[^\s@]+@[^\s@.]+(?:\.[^\s@.]+)+".into(),
        "hostname" => format!(r"(?=.{{1,253}}$){LABEL}(?:\.{LABEL})*"),
        "ipv4" => ipv4(),
        "ipv6" => ipv6(),
        "uri" => uri("", false),
        "uri-reference" => uri("", true),
        "iri" => uri(NON_ASCII, false),
        "iri-reference" => uri(NON_ASCII, true),
        "uri-template" => {
            let variable = r"\w+(?::[1-9]\d{0,3}|\*)?";
            format!(r"(?:[\w!#$&()*+,./:;=?@\[\]~-]|%{HEX}{{2}}|\{{[+#./;?&]?{variable}(?:,{variable})*\}})*")
        }
        "json-pointer" => JSON_POINTER.into(),
        "relative-json-pointer" => format!(r"(?:0|[1-9]\d*)(?:#|{JSON_POINTER})"),
        "regex" => regex(),
        "uuid" => uuid(HEX, HEX),
        // OpenAPI's.
        "byte" => BASE64.into(),
        // pydantic's.
        "uuid1" | "uuid3" | "uuid4" | "uuid5" | "uuid6" | "uuid7" | "uuid8" => uuid(&format[4..], "[89abAB]"),
        "ipvanyaddress" => format!("{}|{}", ipv4(), ipv6()),
        _ => return None,
    };
    Some(format!("^(?:{pattern})$"))
}
