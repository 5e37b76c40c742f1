//! Parsers for the values of flags.

use minnow_engine::format::TensorType;

pub fn tensor_type(name: &str) -> Result<TensorType, String> {
    let names = || TensorType::ALL.iter().map(|kind| kind.name()).collect::<Vec<_>>().join(", ");
    TensorType::named(name).ok_or_else(|| format!("the types are {}", names()))
}

pub fn digest(text: &str) -> Result<String, &'static str> {
    let is_digest = text.len() == 64 && text.bytes().all(|byte| byte.is_ascii_hexdigit());
    is_digest.then(|| text.to_ascii_lowercase()).ok_or("it must be 64 hex digits")
}

pub fn byte_count(text: &str) -> Result<u64, &'static str> {
    let upper = text.to_ascii_uppercase();
    let amount = upper.strip_suffix('B').unwrap_or(&upper);
    let scaled = [('K', 1e3), ('M', 1e6), ('G', 1e9)];
    let (number, unit) = scaled
        .iter()
        .find_map(|&(letter, unit)| Some((amount.strip_suffix(letter)?, unit)))
        .unwrap_or((amount, 1.0));
    let bytes = finite(number).ok().map(|number| (number * unit).round()).filter(|bytes| *bytes >= 1.0);
    bytes.map(|bytes| bytes as u64).ok_or("it must be a number of bytes, such as 50000000, 50M or 1.5G")
}

/// Refuses NaN and infinity, which JSON would turn into null, and null means the default.
pub fn finite(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|number: &f64| number.is_finite()).ok_or("it must be a finite number")
}
