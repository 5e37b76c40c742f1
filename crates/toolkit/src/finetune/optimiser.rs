//! AdamW with clipping, and the schedule of its rate.

use std::f32::consts::PI;

const MEAN_DECAY: f32 = 0.9;
const SQUARE_DECAY: f32 = 0.999;
const EPSILON: f32 = 1e-8;

#[derive(Clone, Debug, PartialEq)]
pub struct AdamW {
    pub values: Vec<f32>,
    /// Running means of the gradient, and of its square.
    pub means: Vec<f32>,
    pub squares: Vec<f32>,
    pub steps: usize,
}

pub fn length(gradient: &[f32]) -> f32 {
    gradient.iter().map(|&x| f64::from(x).powi(2)).sum::<f64>().sqrt() as f32
}

/// The share of the peak rate. It rises over the first twentieth of the steps, and falls along a cosine.
pub fn schedule(step: usize, steps: usize) -> f32 {
    let warm_up = steps.div_ceil(20);
    match step.checked_sub(warm_up) {
        None => (step + 1) as f32 / warm_up as f32,
        Some(since) => 0.5 + 0.5 * (PI * (since + 1) as f32 / (steps - warm_up + 1) as f32).cos(),
    }
}

impl AdamW {
    pub fn new(values: Vec<f32>) -> Self {
        Self { means: vec![0.0; values.len()], squares: vec![0.0; values.len()], values, steps: 0 }
    }

    /// A gradient that is longer than `clip` is shortened to it.
    pub fn step(&mut self, gradient: &[f32], rate: f32, weight_decay: f32, clip: f32) {
        self.steps += 1;
        let scale = (clip / (length(gradient) + 1e-6)).min(1.0);
        let [mean_bias, square_bias] =
            [MEAN_DECAY, SQUARE_DECAY].map(|decay| 1.0 - decay.powf(self.steps as f32));
        let moments = self.means.iter_mut().zip(&mut self.squares);
        for ((value, slope), (mean, square)) in self.values.iter_mut().zip(gradient).zip(moments) {
            let slope = slope * scale;
            *mean += (1.0 - MEAN_DECAY) * (slope - *mean);
            *square += (1.0 - SQUARE_DECAY) * (slope * slope - *square);
            *value -= rate
                * (weight_decay * *value + *mean / mean_bias / ((*square / square_bias).sqrt() + EPSILON));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_rate_rises_to_its_peak_and_falls_and_no_step_is_wasted() {
        let rates: Vec<_> = (0..100).map(|step| schedule(step, 100)).collect();
        assert_eq!(rates[..5], [0.2, 0.4, 0.6, 0.8, 1.0]);
        assert!(rates[4..].is_sorted_by(|a, b| a > b) && (1e-5..1e-3).contains(&rates[99]));
        assert_eq!(schedule(0, 1), 1.0);
    }
}
