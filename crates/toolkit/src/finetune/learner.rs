//! The loss of some examples, and its gradient at an adapter's values.

use minnow_engine::{Result, backend::Batch};

use super::lora::{ADAPTER, Lora};
use crate::{
    corpus::Example,
    gradient::{HEAD_ROWS, Network, loss},
    math::{Matrix, Workers},
    pass::{BATCH_ROWS, batch_of, packed},
};

pub struct Learner<'a> {
    pub lora: &'a Lora,
    pub student: Network<'a>,
    pub teacher: Option<Network<'a>>,
    pub workers: &'a Workers,
}

/// With the rows that predict a scored token.
fn batch_for(examples: &[&Example]) -> (Batch, Vec<usize>) {
    let mut batch = batch_of(examples.iter().map(|example| &example.tokens[..]));
    batch.sequences.iter_mut().for_each(|places| places.adapter = ADAPTER);
    let scored = batch.runs().into_iter().zip(examples).flat_map(|((_, rows), example)| {
        example.scored.iter().cloned().flatten().map(move |position| rows.start + position - 1)
    });
    let scored = scored.collect();
    (batch, scored)
}

impl Learner<'_> {
    /// The mean over the scored tokens, in nats: of the surprise, or with a teacher of the divergence from it.
    /// `gradient`, if it is given, has that mean's added to it.
    pub fn loss(&mut self, examples: &[&Example], mut gradient: Option<&mut [f32]>) -> Result<f32> {
        let Self { lora, student, teacher, workers } = self;
        let count: usize =
            examples.iter().flat_map(|example| &example.scored).map(ExactSizeIterator::len).sum();
        let (share, mut total) = ((count as f32).recip(), 0.0);
        for (batch, scored) in
            packed(examples, BATCH_ROWS, |example| example.tokens.len()).into_iter().map(batch_for)
        {
            let taught = teacher.as_mut().map(|teacher| teacher.hidden(&batch)).transpose()?;
            let mut score = |rows: &[usize], logits: &mut Matrix| {
                let wanted = teacher.as_mut().zip(taught.as_ref());
                let wanted =
                    wanted.map(|(teacher, hidden)| teacher.logits(&hidden.select_rows(rows))).transpose()?;
                let losses = workers.map_rows(
                    logits,
                    #[inline(always)]
                    |at, logits| match &wanted {
                        Some(wanted) => loss::of_teacher(logits, wanted.row(at)),
                        None => loss::of_token(logits, batch.rows[rows[at] + 1].token),
                    },
                );
                total += losses.into_iter().map(f64::from).sum::<f64>();
                Ok(())
            };
            if let Some(sums) = &mut gradient {
                student.backward(&batch, &scored, &mut score, &mut |id, gradient| {
                    lora.gather(id, gradient, share, sums)
                })?;
                continue;
            }
            let hidden = student.hidden(&batch)?;
            for rows in scored.chunks(HEAD_ROWS) {
                score(rows, &mut student.logits(&hidden.select_rows(rows))?)?;
            }
        }
        Ok(total as f32 * share)
    }
}
