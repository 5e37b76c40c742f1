//! Tells sound from silence by the levels of short blocks. Speech rises and falls several times a second, and noise
//! hardly does, so a level is judged against the noise floor: a quiet recording is not taken for a silent one.

use std::ops::Range;

use minnow_engine::speech::SAMPLE_RATE;

/// A tenth of a second.
pub const BLOCK: usize = SAMPLE_RATE / 10;

/// Levels are in dBFS. Nothing below this is sound: it is a few steps of a 16-bit sample.
const INAUDIBLE: f32 = -75.0;

/// How far above the noise floor sound is.
const NOISE_MARGIN: f32 = 6.0;

/// Words under music or loud noise may not clear that margin, so the model gets to judge anything louder than this.
const LOUD: f32 = -40.0;

/// Audio whose levels all lie this close together is a tone or a hiss, however loud it is.
const STEADY_RANGE: f32 = 3.0;

/// The pole of a high-pass filter at about 200 Hz. It removes an offset, and most of a hum or a rumble.
const HIGH_PASS: f32 = 0.92;

pub fn level(block: &[f32]) -> f32 {
    let (mut filtered, mut energy) = (0.0, 0.0);
    for pair in block.windows(2) {
        filtered = HIGH_PASS * filtered + pair[1] - pair[0];
        energy += filtered * filtered;
    }
    10.0 * (energy / block.len() as f32).max(1e-12).log10()
}

/// The level that `percent` of the blocks are below.
pub fn noise_floor(levels: &[f32], percent: usize) -> f32 {
    let mut sorted = levels.to_vec();
    sorted.sort_unstable_by(f32::total_cmp);
    sorted.get(levels.len() * percent / 100).copied().unwrap_or(INAUDIBLE)
}

/// The level above which a block is sound.
pub fn threshold(noise_floor: f32) -> f32 {
    (noise_floor + NOISE_MARGIN).max(INAUDIBLE)
}

pub fn loudest(levels: &[f32]) -> f32 {
    levels.iter().copied().fold(f32::MIN, f32::max)
}

/// The blocks from the first that is above `threshold` to the last.
pub fn blocks_above(levels: &[f32], threshold: f32) -> Option<Range<usize>> {
    let is_sound = |&level: &f32| level > threshold;
    Some(levels.iter().position(is_sound)?..levels.iter().rposition(is_sound)? + 1)
}

/// The samples from the first sound to the last, or to a silence of `max_gap` samples. In doubt it finds sound, since
/// what it passes over is never heard.
pub fn find_sound(samples: &[f32], max_gap: usize) -> Option<Range<usize>> {
    let levels = Vec::from_iter(samples.chunks_exact(BLOCK).map(level));
    let floor = noise_floor(&levels, 2);
    if loudest(&levels) < floor + STEADY_RANGE {
        return None;
    }
    let threshold = threshold(floor).min(LOUD);
    let Range { start, end } = blocks_above(&levels, threshold)?;
    let gap = levels[start..end].windows(max_gap / BLOCK).position(|levels| loudest(levels) <= threshold);
    Some(start * BLOCK..gap.map_or(end, |gap| start + gap) * BLOCK)
}
