//! Losses on one row of logits, `[vocabulary]`. Each returns the loss in nats, and replaces the logits with its
//! gradient.

use minnow_engine::Token;

use crate::common::linalg::{dot, softmax};

/// Cross-entropy against the label `token`.
#[inline(always)]
pub fn cross_entropy(logits: &mut [f32], token: Token) -> f32 {
    let logit = logits[token as usize];
    let loss = softmax(logits) - logit;
    logits[token as usize] -= 1.0;
    loss
}

/// Cross-entropy against a label sampled from the logits themselves, by a uniform `draw` from 0 to 1. The expected
/// square of this gradient is the Fisher information.
#[inline(always)]
pub fn sampled_cross_entropy(logits: &mut [f32], mut draw: f32) -> f32 {
    softmax(logits);
    let drawn = logits.iter().position(|probability| {
        draw -= probability;
        draw < 0.0
    });
    let probability = &mut logits[drawn.unwrap_or(0)];
    *probability -= 1.0;
    -probability.ln_1p()
}

/// KL(teacher ‖ student), the loss of knowledge distillation (Hinton et al., 2015).
#[inline(always)]
pub fn kl_divergence(logits: &mut [f32], teacher: &[f32]) -> f32 {
    let mut target = teacher.to_vec();
    let entropy = softmax(&mut target) - dot(&target, teacher);
    let expected = dot(&target, logits);
    let loss = softmax(logits) - expected - entropy;
    logits.iter_mut().zip(&target).for_each(|(probability, target)| *probability -= target);
    loss
}
