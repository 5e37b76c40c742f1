//! The Unicode character classes and accent stripping that the tokenizers need.

mod tables;

use alloc::{string::String, vec::Vec};

use self::tables::{BASES, RUNS};

/// A set of the bits below.
pub type Classes = u16;

pub const UPPER: Classes = 1;
pub const LOWER: Classes = 1 << 1;
pub const UNCASED: Classes = 1 << 2;
pub const MARK: Classes = 1 << 3;
pub const NUMBER: Classes = 1 << 4;
pub const PUNCTUATION: Classes = 1 << 5;
/// BERT drops it: control, format and private-use characters.
pub const INVISIBLE: Classes = 1 << 6;
/// BERT drops it when it strips accents.
const ACCENT: Classes = 1 << 7;
/// BERT makes it a word of its own: punctuation and CJK ideographs.
pub const ISOLATED: Classes = 1 << 8;
pub const LETTER: Classes = UPPER | LOWER | UNCASED;

const CLASS_BITS: u32 = 9;
const CLASS_MASK: u32 = (1 << CLASS_BITS) - 1;

const ASCII: [Classes; 128] = {
    let mut classes = [0; 128];
    let mut code = 0;
    let mut run = 0;
    while code < classes.len() {
        if RUNS[run + 1] >> CLASS_BITS == code as u32 {
            run += 1;
        }
        classes[code] = (RUNS[run] & CLASS_MASK) as Classes;
        code += 1;
    }
    classes
};

/// Whether the character is in any of the classes.
#[inline(never)]
pub fn is(character: char, classes: Classes) -> bool {
    let found = ASCII.get(character as usize).copied().unwrap_or_else(|| {
        let run = RUNS.partition_point(|run| run >> CLASS_BITS <= character as u32) - 1;
        (RUNS[run] & CLASS_MASK) as Classes
    });
    found & classes != 0
}

/// Canonical decomposition (NFD), without the non-spacing marks.
pub struct AccentStripper(Vec<(char, char)>);

impl AccentStripper {
    pub fn new() -> Self {
        let mut letters = BASES.chars();
        Self(core::iter::from_fn(|| letters.next().zip(letters.next())).collect())
    }

    pub fn push_stripped(&self, character: char, out: &mut String) {
        let start = self.0.partition_point(|pair| pair.0 < character);
        let count = self.0[start..].iter().take_while(|pair| pair.0 == character).count();
        if let '\u{ac00}'..='\u{d7a3}' = character {
            // Hangul syllables count through 19 leading consonants, 21 vowels, and 27 trailing ones or none.
            let index = character as u32 - 0xac00;
            let parts = [0x1100 + index / (21 * 28), 0x1161 + index / 28 % 21, 0x11a7 + index % 28];
            out.extend(parts.into_iter().filter(|&part| part != 0x11a7).filter_map(char::from_u32));
        } else if count > 0 {
            out.extend(self.0[start..][..count].iter().map(|pair| pair.1));
        } else if !is(character, ACCENT) {
            out.push(character);
        }
    }
}
