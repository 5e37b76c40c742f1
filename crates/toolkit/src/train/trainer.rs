//! The training objective: the loss of a batch of examples, and its gradient with respect to the LoRA parameters.

use minnow_engine::{Result, batch::Batch};

use super::lora::{ADAPTER, Lora};
use crate::common::{
    backward::{HEAD_ROWS, Network, loss},
    corpus::Example,
    linalg::{Matrix, Workers},
    segments::batches::{BATCH_ROWS, batch_of, pack_sequences},
};

pub struct Trainer<'a> {
    pub lora: &'a Lora,
    pub student: Network<'a>,
    pub teacher: Option<Network<'a>>,
    pub workers: &'a Workers,
}

/// A batch, and its rows that predict a token in the loss mask.
fn batch_for(examples: &[&Example]) -> (Batch, Vec<usize>) {
    let mut batch = batch_of(examples.iter().map(|example| &example.tokens[..]));
    batch.sequences.iter_mut().for_each(|sequence| sequence.adapter = ADAPTER);
    let scored = batch.sequence_rows().into_iter().zip(examples).flat_map(|((_, rows), example)| {
        example.scored.iter().cloned().flatten().map(move |position| rows.start + position - 1)
    });
    let scored = scored.collect();
    (batch, scored)
}

impl Trainer<'_> {
    /// The mean loss over the scored tokens, in nats: cross-entropy, or with a teacher the KL divergence from it.
    /// If `gradient` is given, the gradient of that mean is added to it.
    pub fn loss(&mut self, examples: &[&Example], mut gradient: Option<&mut [f32]>) -> Result<f32> {
        let Self { lora, student, teacher, workers } = self;
        let count: usize =
            examples.iter().flat_map(|example| &example.scored).map(ExactSizeIterator::len).sum();
        let per_token = (count as f32).recip();
        let mut total = 0.0;
        for (batch, scored) in
            pack_sequences(examples, BATCH_ROWS, |example| example.tokens.len()).into_iter().map(batch_for)
        {
            let teacher_hidden = teacher.as_mut().map(|teacher| teacher.hidden(&batch)).transpose()?;
            let mut score = |rows: &[usize], logits: &mut Matrix| {
                let teacher_logits = teacher.as_mut().zip(teacher_hidden.as_ref());
                let teacher_logits = teacher_logits
                    .map(|(teacher, hidden)| teacher.logits(&hidden.select_rows(rows)))
                    .transpose()?;
                let losses = workers.map_rows(
                    logits,
                    #[inline(always)]
                    |at, logits| match &teacher_logits {
                        Some(teacher_logits) => loss::kl_divergence(logits, teacher_logits.row(at)),
                        None => loss::cross_entropy(logits, batch.rows[rows[at] + 1].token),
                    },
                );
                total += losses.into_iter().map(f64::from).sum::<f64>();
                Ok(())
            };
            if let Some(sums) = &mut gradient {
                student.backward(&batch, &scored, &mut score, &mut |id, gradient| {
                    lora.accumulate_gradient(id, gradient, per_token, sums)
                })?;
                continue;
            }
            let hidden = student.hidden(&batch)?;
            for rows in scored.chunks(HEAD_ROWS) {
                score(rows, &mut student.logits(&hidden.select_rows(rows))?)?;
            }
        }
        Ok(total as f32 * per_token)
    }
}
