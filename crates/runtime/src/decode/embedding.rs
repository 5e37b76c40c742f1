//! Pools a text's hidden states into one embedding: their mean, the first (CLS) or the last.

use minnow_engine::{Result, backend::Backend, ensure, spec::Pooling};

/// Returns an L2-normalised vector. `outputs` are the text's outputs in the batch that has just finished.
pub fn pool(
    backend: &mut dyn Backend,
    pooling: Pooling,
    outputs: std::ops::Range<usize>,
) -> Result<Vec<f32>> {
    let pooled = match pooling {
        Pooling::Mean => outputs,
        Pooling::Cls => outputs.start..outputs.start + 1,
        Pooling::Last => outputs.end - 1..outputs.end,
    };
    let mut sums = Vec::new();
    for output in pooled {
        let row = backend.logits(output);
        sums.resize(row.len(), 0.0);
        sums.iter_mut().zip(row).for_each(|(sum, x)| *sum += f64::from(*x));
    }
    let norm = sums.iter().map(|sum| sum * sum).sum::<f64>().sqrt();
    ensure!(
        norm.is_normal(),
        CorruptModel,
        "the model's output is zero or not finite, so its weights are damaged"
    );
    Ok(sums.iter().map(|sum| (sum / norm) as f32).collect())
}
