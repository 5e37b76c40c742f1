//! Made-up calibration text. A fit to one kind of text moves its errors into the directions which that text never
//! uses, and other kinds then pay for them. Random tokens use all directions.

use minnow_engine::{Token, generation::Random};

/// The pieces of real text for each piece of noise.
const REAL_PIECES: usize = 4;
/// Vocabularies list their tokens in about the order of frequency. Zipf's law holds from about this rank on.
const COMMON_TOKENS: f64 = 200.0;
/// Text repeats itself, and some attention heads do nothing else than follow that.
const REPEAT_CHANCE: f64 = 0.15;
const LONGEST_REPEAT: usize = 6;

/// Pieces as long as some of `text`'s, and with the same first token, which may be one that the model needs.
pub fn noise_for(text: &[Vec<Token>], vocabulary: usize) -> Vec<Vec<Token>> {
    let (mut random, span) = (Random::new(0), 1.0 + vocabulary as f64 / COMMON_TOKENS);
    let piece = |real: &Vec<Token>| {
        let mut tokens = Vec::from_iter(real.first().copied());
        while tokens.len() < real.len() {
            if random.unit() < REPEAT_CHANCE {
                let start = random.below(tokens.len());
                tokens.extend_from_within(start..tokens.len().min(start + 1 + random.below(LONGEST_REPEAT)));
            } else {
                let rank = COMMON_TOKENS * (span.powf(random.unit()) - 1.0);
                tokens.push((rank as usize).min(vocabulary - 1) as Token);
            }
        }
        tokens.truncate(real.len());
        tokens
    };
    text.iter().skip(REAL_PIECES - 1).step_by(REAL_PIECES).map(piece).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn noise_is_a_quarter_as_long_and_reaches_all_over_the_vocabulary() {
        let noise = noise_for(&vec![vec![7; 500]; 9], 10_000);
        assert_eq!(Vec::from_iter(noise.iter().map(|piece| (piece[0], piece.len()))), [(7, 500); 2]);
        let mut tenths = Vec::from_iter(noise.concat().iter().map(|token| token / 1000));
        tenths.sort_unstable();
        tenths.dedup();
        assert_eq!(tenths, Vec::from_iter(0..10));
    }
}
