//! Each of these gives a loss in nats, and replaces a row of logits with its gradient.

use minnow_engine::Token;

use crate::math::{dot, softmax};

#[inline(always)]
pub fn of_token(logits: &mut [f32], token: Token) -> f32 {
    let logit = logits[token as usize];
    let loss = softmax(logits) - logit;
    logits[token as usize] -= 1.0;
    loss
}

/// Of the token that a number from 0 to 1 draws from the logits themselves.
#[inline(always)]
pub fn of_draw(logits: &mut [f32], mut draw: f32) -> f32 {
    softmax(logits);
    let drawn = logits.iter().position(|share| {
        draw -= share;
        draw < 0.0
    });
    let share = &mut logits[drawn.unwrap_or(0)];
    *share -= 1.0;
    -share.ln_1p()
}

/// The KL divergence from a teacher's logits.
#[inline(always)]
pub fn of_teacher(logits: &mut [f32], teacher: &[f32]) -> f32 {
    let mut wanted = teacher.to_vec();
    let entropy = softmax(&mut wanted) - dot(&wanted, teacher);
    let expected = dot(&wanted, logits);
    let loss = softmax(logits) - expected - entropy;
    logits.iter_mut().zip(&wanted).for_each(|(share, wanted)| *share -= wanted);
    loss
}
