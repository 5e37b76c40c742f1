//! The `strftime_now` function that transformers gives to templates.

use crate::{Budget, Result, Text, Value, fail, text::TextBuilder};

const MONTHS: &str = "January February March April May June July August September October November December";
const WEEKDAYS: &str = "Thursday Friday Saturday Sunday Monday Tuesday Wednesday";

/// Formats a time in UTC. Only the directives that real templates use are supported.
pub fn format(format: &Text, unix_ms: f64, budget: &Budget) -> Result<Value> {
    let seconds = (unix_ms / 1000.0) as u64;
    // `civil_date` loops once for each month since 1970.
    budget.spend((seconds / 86_400 / 28) as usize, 4)?;
    let (year, month, day) = civil_date(seconds / 86_400);
    let name = |names: &'static str, index: u64| names.split(' ').nth(index as usize).unwrap_or(names);
    let month_name = name(MONTHS, month - 1);
    let weekday = name(WEEKDAYS, seconds / 86_400 % 7);
    let mut out = TextBuilder::new(budget);
    let mut rest = &format[..];
    while let Some((before, after)) = rest.split_once('%') {
        out.push_slice(format, before)?;
        let unpadded = after.strip_prefix('-');
        let directive = unpadded.unwrap_or(after);
        let two_digits =
            |number: u64| format!("{number:0width$}", width = if unpadded.is_some() { 1 } else { 2 });
        budget.step()?;
        out.push_literal(&match directive.bytes().next() {
            Some(b'Y') => year.to_string(),
            Some(b'y') => two_digits(year % 100),
            Some(b'm') => two_digits(month),
            Some(b'd') => two_digits(day),
            Some(b'H') => two_digits(seconds / 3600 % 24),
            Some(b'M') => two_digits(seconds / 60 % 60),
            Some(b'S') => two_digits(seconds % 60),
            Some(b'B') => month_name.into(),
            Some(b'b') => month_name[..3].into(),
            Some(b'A') => weekday.into(),
            Some(b'a') => weekday[..3].into(),
            Some(b'%') => "%".into(),
            _ => return fail(&["cannot format a date as ", format]),
        })?;
        rest = &directive[1..];
    }
    out.push_slice(format, rest)?;
    out.finish()
}

/// The year, month and day that are `days` after the start of 1970.
fn civil_date(mut days: u64) -> (u64, u64, u64) {
    let mut year = 1970u64;
    let mut month = 1;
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
        year += month / 12;
        month = month % 12 + 1;
    }
}
