//! `char::to_lowercase` and `char::to_uppercase`, whose tables would add 14 kB to a page's download. Those list every
//! character, and these list runs of them.

#![no_std]

/// Every `step`th character from `first` to `first + span` maps to the one that is `offset` further on.
struct Run {
    first: u32,
    span: u16,
    step: u16,
    offset: i32,
}

struct Mapping {
    /// In order.
    runs: &'static [Run],
    /// A character, and then the two or three that it becomes. With two, the last is 0.
    expansions: &'static [[u16; 4]],
}

include!(concat!(env!("OUT_DIR"), "/tables.rs"));

impl Mapping {
    fn apply(&self, character: char) -> impl Iterator<Item = char> {
        let code = u32::from(character);
        let (codes, count) = match self.expansions.iter().find(|entry| u32::from(entry[0]) == code) {
            Some(&[_, mapped @ ..]) => (mapped.map(u32::from), 2 + usize::from(mapped[2] != 0)),
            None => {
                let run =
                    self.runs[..self.runs.partition_point(|run| run.first <= code)].last().filter(|run| {
                        code - run.first <= run.span.into()
                            && (code - run.first).is_multiple_of(run.step.into())
                    });
                ([code.wrapping_add_signed(run.map_or(0, |run| run.offset)), 0, 0], 1)
            }
        };
        codes.into_iter().take(count).filter_map(char::from_u32)
    }
}

pub fn to_lowercase(character: char) -> impl Iterator<Item = char> {
    LOWER.apply(character)
}

pub fn to_uppercase(character: char) -> impl Iterator<Item = char> {
    UPPER.apply(character)
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_character_maps_as_in_the_standard_library() {
        for character in '\0'..=char::MAX {
            assert!(super::to_lowercase(character).eq(character.to_lowercase()), "{character:?}");
            assert!(super::to_uppercase(character).eq(character.to_uppercase()), "{character:?}");
        }
    }
}
