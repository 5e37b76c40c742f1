//! Takes all the text through the teacher, one segment at a time, and makes lessons of what each one does.

use std::mem;

use minnow_engine::{Result, backend::Batch, generation::Random, spec::Body};

use super::apprentice::Lesson;
use crate::{
    math::{Matrix, Workers, shuffled},
    original::Original,
    pass::{Pass, RESIDUAL, Runner, Segment, loose_rows},
};

/// Tokens of one piece of text are much alike, so a feed-forward block gets them mixed from this many batches.
const MIXED_BATCHES: usize = 32;
const MIXED_ROWS: usize = 256;

pub struct Course<'a> {
    teacher: &'a Original,
    pass: &'a Pass,
    workers: &'a Workers,
    batches: &'a [Batch],
    /// For each batch, the next segment's inputs.
    stream: Vec<Vec<Matrix>>,
    random: Random,
}

impl<'a> Course<'a> {
    pub fn new(teacher: &'a Original, pass: &'a Pass, workers: &'a Workers, batches: &'a [Batch]) -> Self {
        Self {
            teacher,
            pass,
            workers,
            batches,
            stream: vec![Vec::new(); batches.len()],
            random: Random::new(0),
        }
    }

    fn runner(&self, segment: &Segment) -> Result<Runner> {
        Runner::new(&self.pass.plan, segment.ops.clone(), self.workers, |id| self.teacher.stored(id))
    }

    pub fn skip(&mut self, segment: &Segment) -> Result<()> {
        let mut runner = self.runner(segment)?;
        for (batch, values) in self.batches.iter().zip(&mut self.stream) {
            *values = runner.pass_on(segment, batch, values)?;
        }
        Ok(())
    }

    /// Moves past a block. `learn` gets each token once, in lessons, with the share of all of them that is past.
    pub fn teach(
        &mut self,
        segment: &Segment,
        learn: &mut dyn FnMut(&Lesson, f32) -> Result<()>,
    ) -> Result<()> {
        let is_row_wise = segment.block.is_some_and(|block| matches!(block.body, Body::Dense { .. }));
        let (mut runner, order) = (self.runner(segment)?, shuffled(self.batches.len(), &mut self.random));
        let (total, mut past) = (self.batches.iter().map(|batch| batch.rows.len()).sum::<usize>(), 0);
        for group in order.chunks(if is_row_wise { MIXED_BATCHES } else { 1 }) {
            let mut lessons = Vec::new();
            for &at in group {
                let outputs = runner.pass_on(segment, &self.batches[at], &self.stream[at])?;
                // The residual stream is the first buffer, and so the first of any list of them.
                let (wanted, inputs) =
                    (outputs[RESIDUAL].clone(), &mut mem::replace(&mut self.stream[at], outputs));
                lessons.push(Lesson {
                    batch: self.batches[at].clone(),
                    input: inputs.swap_remove(RESIDUAL),
                    wanted,
                });
            }
            let mut give = |lesson: Lesson| {
                let share = past as f32 / total as f32;
                past += lesson.input.height();
                learn(&lesson, share)
            };
            if is_row_wise {
                mixed(&lessons, &mut self.random).try_for_each(&mut give)?;
            } else {
                lessons.into_iter().try_for_each(&mut give)?;
            }
        }
        Ok(())
    }
}

fn mixed(lessons: &[Lesson], random: &mut Random) -> impl Iterator<Item = Lesson> {
    let rows: Vec<_> =
        lessons.iter().flat_map(|lesson| lesson.input.rows().zip(lesson.wanted.rows())).collect();
    let (order, width) = (shuffled(rows.len(), random), lessons[0].input.columns);
    let count = rows.len().div_ceil(MIXED_ROWS);
    (0..count).map(move |number| {
        let (input, wanted): (Vec<_>, Vec<_>) =
            order.iter().skip(number).step_by(count).map(|&at| rows[at]).unzip();
        let batch = loose_rows(input.len());
        Lesson {
            batch,
            input: Matrix::new(width, input.concat()),
            wanted: Matrix::new(width, wanted.concat()),
        }
    })
}
