//! Synthetic calibration sequences of random tokens, which regularize the Hessian. A fit to one kind of text moves
//! its errors into directions that this text never uses, and other kinds of text then suffer. Random tokens use all
//! directions.

use minnow_engine::{Token, random::Random};

/// Real sequences for each random one.
const REAL_PER_RANDOM: usize = 4;
/// Vocabularies list their tokens in about the order of frequency. Zipf's law holds from about this rank on.
const COMMON_TOKENS: f64 = 200.0;
/// Real text repeats itself, and induction heads respond to nothing else.
const REPEAT_CHANCE: f64 = 0.15;
const LONGEST_REPEAT: usize = 6;

/// Sequences as long as some of `text`'s, and with the same first token, which may be a BOS that the model needs.
pub fn random_sequences(text: &[Vec<Token>], vocabulary: usize) -> Vec<Vec<Token>> {
    let mut random = Random::new(0);
    let span = 1.0 + vocabulary as f64 / COMMON_TOKENS;
    let sequence = |real: &Vec<Token>| {
        let mut tokens = Vec::from_iter(real.first().copied());
        while tokens.len() < real.len() {
            if random.uniform() < REPEAT_CHANCE {
                let start = random.below(tokens.len());
                tokens.extend_from_within(start..tokens.len().min(start + 1 + random.below(LONGEST_REPEAT)));
            } else {
                let rank = COMMON_TOKENS * (span.powf(random.uniform()) - 1.0);
                tokens.push((rank as usize).min(vocabulary - 1) as Token);
            }
        }
        tokens.truncate(real.len());
        tokens
    };
    text.iter().skip(REAL_PER_RANDOM - 1).step_by(REAL_PER_RANDOM).map(sequence).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn random_text_is_a_quarter_as_long_and_covers_the_vocabulary() {
        let random_text = random_sequences(&vec![vec![7; 500]; 9], 10_000);
        assert_eq!(
            Vec::from_iter(random_text.iter().map(|sequence| (sequence[0], sequence.len()))),
            [(7, 500); 2]
        );
        let mut tenths = Vec::from_iter(random_text.concat().iter().map(|token| token / 1000));
        tenths.sort_unstable();
        tenths.dedup();
        assert_eq!(tenths, Vec::from_iter(0..10));
    }
}
