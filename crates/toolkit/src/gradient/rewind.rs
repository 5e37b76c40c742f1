//! Takes gradients back along a tape, by the rule for each operation on it.

use std::collections::BTreeMap;

use minnow_engine::{
    Result,
    adapter::Adaptation,
    backend::Batch,
    error,
    plan::{BufferId, Op, Plan},
    weights::WeightId,
};

use super::{
    attention::Attention,
    rules::{self, Unrotation},
    tape::Tape,
    transposed::Transposed,
};
use crate::{
    math::{Matrix, Workers},
    original::Original,
};

/// Hears the gradient at a frozen matrix's product, and at the weights of a trained one.
pub type Listener<'a> = &'a mut dyn FnMut(WeightId, &Matrix);

/// The gradient so far at each buffer.
#[derive(Default)]
pub struct Gradients(BTreeMap<BufferId, Matrix>);

impl Gradients {
    pub fn add(&mut self, buffer: BufferId, gradient: Matrix) {
        match self.0.get_mut(&buffer) {
            Some(sum) => sum.add(1.0, &gradient),
            None => drop(self.0.insert(buffer, gradient)),
        }
    }

    pub fn take(&mut self, buffer: BufferId) -> Result<Matrix> {
        self.0.remove(&buffer).ok_or_else(|| error!(Internal, "an operation's result is never used"))
    }
}

pub struct Rewinder<'a> {
    original: &'a Original,
    workers: &'a Workers,
    /// The matrices that learn: halves of adaptations, or the model's own.
    pub trained: BTreeMap<WeightId, Matrix>,
    /// Made at the first frozen product, so a teacher has none.
    transposed: Option<Transposed>,
    unrotations: Vec<Unrotation>,
}

impl<'a> Rewinder<'a> {
    pub fn new(original: &'a Original, workers: &'a Workers) -> Self {
        Self { original, workers, trained: BTreeMap::new(), transposed: None, unrotations: Vec::new() }
    }

    fn vector(&self, id: Option<WeightId>) -> Option<Vec<f32>> {
        id.map(|id| self.original.matrix(id).values)
    }

    pub fn rewind(
        &mut self,
        plan: &Plan,
        Tape(mut steps): Tape,
        batch: &Batch,
        gradients: &mut Gradients,
        listener: Listener,
    ) -> Result<()> {
        let workers = self.workers;
        while let Some((op, values)) = steps.pop() {
            let Some(out) = op.writes() else { continue };
            let mut gradient = gradients.take(out)?;
            // Where the gradient goes next. An operation that works in place passes it on to its own buffer.
            let mut target = out;
            match op {
                Op::Norm { input, norm, .. } => {
                    rules::norm(&mut gradient, &values[0], norm, self.vector(norm.gains).as_deref(), workers);
                    target = input;
                }
                Op::MatMul { input, weight, .. } if self.trained.contains_key(&weight) => {
                    listener(weight, &workers.product(gradient.view().transpose(), values[0].view()));
                    if steps.iter().all(|(earlier, _)| earlier.writes() != Some(input)) {
                        continue;
                    }
                    (gradient, target) =
                        (workers.product(gradient.view(), self.trained[&weight].view()), input);
                }
                Op::MatMul { input, weight, .. } => {
                    listener(weight, &gradient);
                    let transposed = match &mut self.transposed {
                        Some(made) => made,
                        room => room.insert(Transposed::new(plan, self.original, workers)?),
                    };
                    (gradient, target) = (transposed.multiply(weight, &gradient)?, input);
                }
                Op::Adapt { input, adaptation, .. } => {
                    let sum = gradients.0.entry(input);
                    let sum = sum.or_insert_with(|| Matrix::zeros(gradient.height(), values[0].columns));
                    self.adapt(adaptation, &values[0], &gradient, sum, listener);
                }
                Op::Rope { head_size, rope, .. } => {
                    let known =
                        self.unrotations.iter().position(|known| known.rope == rope).unwrap_or_else(|| {
                            self.unrotations
                                .push(Unrotation::new(rope, self.vector(rope.divisors).as_deref()));
                            self.unrotations.len() - 1
                        });
                    self.unrotations[known].apply(&mut gradient, head_size, batch, workers);
                }
                Op::Attention { cache, query, scores, .. } => {
                    let Some((Op::CacheWrite { key, value, .. }, cached)) = steps.last() else {
                        return Err(error!(Internal, "attention does not follow its keys"));
                    };
                    let (shape, inputs) = (plan.caches[cache], [&*values[0], &cached[0], &cached[1]]);
                    let [at_query, at_key, at_value] =
                        Attention { batch, shape, scores, inputs }.backward(&gradient, workers);
                    gradients.add(*key, at_key);
                    gradients.add(*value, at_value);
                    (gradient, target) = (at_query, query);
                }
                Op::Activate { activation, times, .. } => {
                    let factors = times.map(|(_, first)| (&*values[1], first));
                    let at_times = rules::activate(&mut gradient, &values[0], activation, factors, workers);
                    times
                        .zip(at_times)
                        .into_iter()
                        .for_each(|((buffer, _), at_times)| gradients.add(buffer, at_times));
                }
                Op::Add { input, factor, .. } => {
                    let mut share = gradient.clone();
                    share.scale(factor);
                    gradients.add(input, share);
                }
                Op::Scale { by, .. } => gradient.scale(self.original.matrix(by).values[0]),
                _ => return Err(error!(Internal, "{op:?} has no derivative")),
            }
            gradients.add(target, gradient);
        }
        Ok(())
    }

    fn adapt(
        &self,
        adaptation: Adaptation,
        input: &Matrix,
        gradient: &Matrix,
        at_input: &mut Matrix,
        listener: Listener,
    ) {
        let (workers, [down, up]) =
            (self.workers, [adaptation.down, adaptation.up].map(|id| self.trained[&id].view()));
        let mut middle = workers.product(input.view(), down.transpose());
        let mut at_middle = workers.product(gradient.view(), up);
        [&mut middle, &mut at_middle].into_iter().for_each(|matrix| matrix.scale(adaptation.scale));
        listener(adaptation.up, &workers.product(gradient.view().transpose(), middle.view()));
        listener(adaptation.down, &workers.product(at_middle.view().transpose(), input.view()));
        workers.add_product(at_input.view_mut(), 1.0, at_middle.view(), down);
    }
}
