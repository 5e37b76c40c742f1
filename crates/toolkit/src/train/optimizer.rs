//! AdamW (Loshchilov and Hutter, 2019, arXiv:1711.05101) with gradient clipping, and a cosine learning rate
//! schedule with linear warm-up.

use std::f32::consts::PI;

const BETA1: f32 = 0.9;
const BETA2: f32 = 0.999;
const EPSILON: f32 = 1e-8;

#[derive(Clone, Debug, PartialEq)]
pub struct AdamW {
    pub params: Vec<f32>,
    /// Exponential moving averages of the gradient, and of its square.
    pub first_moments: Vec<f32>,
    pub second_moments: Vec<f32>,
    pub steps: usize,
}

pub fn l2_norm(gradient: &[f32]) -> f32 {
    gradient.iter().map(|&x| f64::from(x).powi(2)).sum::<f64>().sqrt() as f32
}

/// The fraction of the peak learning rate. It warms up over the first 5% of the steps, and decays along a cosine.
pub fn lr_schedule(step: usize, steps: usize) -> f32 {
    let warm_up = steps.div_ceil(20);
    match step.checked_sub(warm_up) {
        None => (step + 1) as f32 / warm_up as f32,
        Some(since) => 0.5 + 0.5 * (PI * (since + 1) as f32 / (steps - warm_up + 1) as f32).cos(),
    }
}

impl AdamW {
    pub fn new(params: Vec<f32>) -> Self {
        Self {
            first_moments: vec![0.0; params.len()],
            second_moments: vec![0.0; params.len()],
            params,
            steps: 0,
        }
    }

    /// A gradient whose L2 norm exceeds `max_grad_norm` is scaled down to it.
    pub fn step(&mut self, gradient: &[f32], learning_rate: f32, weight_decay: f32, max_grad_norm: f32) {
        self.steps += 1;
        let scale = (max_grad_norm / (l2_norm(gradient) + 1e-6)).min(1.0);
        let [bias_correction1, bias_correction2] =
            [BETA1, BETA2].map(|beta| 1.0 - beta.powf(self.steps as f32));
        let moments = self.first_moments.iter_mut().zip(&mut self.second_moments);
        for ((param, grad), (m, v)) in self.params.iter_mut().zip(gradient).zip(moments) {
            let grad = grad * scale;
            *m += (1.0 - BETA1) * (grad - *m);
            *v += (1.0 - BETA2) * (grad * grad - *v);
            *param -= learning_rate
                * (weight_decay * *param
                    + *m / bias_correction1 / ((*v / bias_correction2).sqrt() + EPSILON));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_rate_rises_to_its_peak_and_falls_and_no_step_is_wasted() {
        let rates: Vec<_> = (0..100).map(|step| lr_schedule(step, 100)).collect();
        assert_eq!(rates[..5], [0.2, 0.4, 0.6, 0.8, 1.0]);
        assert!(rates[4..].is_sorted_by(|a, b| a > b) && (1e-5..1e-3).contains(&rates[99]));
        assert_eq!(lr_schedule(0, 1), 1.0);
    }
}
