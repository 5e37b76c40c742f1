//! What convolutions and recurrences keep for each sequence, and the sharing out of their work.

use std::{ops::Range, slice};

use minnow_engine::{
    Result,
    backend::{Batch, Places},
    spec::DeltaRule,
};

use crate::{
    Isa, Pool,
    kernels::recur::{Convolve, Recur},
    memory::Rows,
};

/// The columns of a convolution that a thread takes at once.
const STRIP: usize = 512;

pub struct States {
    isa: Isa,
    /// Where each layer's floats start in a state, and then the end of the last.
    starts: Vec<usize>,
    /// Each is one row.
    states: Vec<Rows>,
}

impl States {
    pub fn new(isa: Isa, layers: &[usize]) -> Self {
        let mut starts = vec![0usize];
        // If a sum saturates, a state is too large to allocate.
        layers.iter().for_each(|floats| {
            starts.push(starts[starts.len() - 1].saturating_add(*floats).min(usize::MAX / 2))
        });
        Self { isa, starts, states: Vec::new() }
    }

    fn floats(&self) -> usize {
        self.starts[self.starts.len() - 1]
    }

    pub fn reserve(&mut self, count: usize) -> Result<()> {
        while self.floats() > 0 && self.states.len() < count {
            let mut state = Rows::new(self.floats())?;
            state.reserve(1)?;
            self.states.push(state);
        }
        Ok(())
    }

    pub fn bytes(&self) -> u64 {
        4 * self.floats() as u64 * self.states.len() as u64
    }

    /// The bytes of a state, in every layer.
    pub fn regions(&mut self, state: usize) -> Result<Vec<&mut [u8]>> {
        self.reserve(state + 1)?;
        // SAFETY: `self` is borrowed exclusively while the slice lives, and any bytes make floats.
        let bytes = |row: &Rows| unsafe { slice::from_raw_parts_mut(row.at(0, 1).cast(), 4 * row.width) };
        Ok(self.states.get(state).map(bytes).into_iter().collect())
    }

    /// Some of a layer's floats in the state that a sequence writes, set to those that it continues.
    ///
    /// # Safety
    /// Nothing else uses those floats of either state while the slice lives, except to read the earlier one.
    #[expect(clippy::mut_from_ref, reason = "threads share the states and take a part each")]
    unsafe fn resume(&self, places: &Places, layer: usize, floats: Range<usize>) -> &mut [f32] {
        let floats = self.starts[layer] + floats.start..self.starts[layer] + floats.end;
        // SAFETY: the caller's promise; and `before` is another state than `after`.
        unsafe {
            let after = self.states[places.state_after as usize].columns_mut(0, floats.clone());
            match places.state_before {
                None => after.fill(0.0),
                Some(before) if before == places.state_after => {}
                Some(before) => after.copy_from_slice(&self.states[before as usize].row(0)[floats]),
            }
            after
        }
    }

    /// `taps` has a row of weights for each tap.
    pub fn convolve(&self, pool: &mut Pool, batch: &Batch, layer: usize, buffer: &Rows, taps: &[f32]) {
        let (runs, strips) = (batch.runs(), buffer.width.div_ceil(STRIP));
        let earlier = taps.len() / buffer.width - 1;
        pool.for_each(runs.len() * strips, (8 / batch.rows.len()).max(1), &|items, _| {
            for ((places, rows), first) in items.map(|item| (&runs[item / strips], item % strips * STRIP)) {
                let columns = first..buffer.width.min(first + STRIP);
                // SAFETY: each strip of each sequence goes to one thread, and no two sequences write one state.
                unsafe {
                    let history = self.resume(places, layer, earlier * columns.start..earlier * columns.end);
                    for row in rows.clone() {
                        let values = buffer.columns_mut(row, columns.clone());
                        self.isa.run(Convolve {
                            values,
                            history,
                            taps: &taps[first..],
                            tap_step: buffer.width,
                        });
                    }
                }
            }
        });
    }

    pub fn recur(
        &self,
        pool: &mut Pool,
        batch: &Batch,
        layer: usize,
        rule: DeltaRule,
        rates: &[f32],
        buffers: [&Rows; 4],
    ) {
        let ([mixed, decay, strength, out], runs, floats) = (buffers, batch.runs(), rule.size * rule.size);
        assert!(buffers[..3].iter().all(|&input| !std::ptr::eq(input, out)), "the buffers must differ");
        pool.for_each(runs.len() * rule.value_heads, 1, &|items, _| {
            for ((places, rows), head) in
                items.map(|item| (&runs[item / rule.value_heads], item % rule.value_heads))
            {
                // SAFETY: each head of each sequence goes to one thread, and no two sequences write one state.
                unsafe {
                    let state = self.resume(places, layer, head * floats..(head + 1) * floats);
                    for row in rows.clone() {
                        self.isa.run(Recur {
                            state,
                            inputs: rule.columns(head).map(|first| &mixed.row(row)[first..][..rule.size]),
                            kept: DeltaRule::kept(rates[head], decay.row(row)[head]),
                            strength: strength.row(row)[head],
                            out: out.columns_mut(row, head * rule.size..(head + 1) * rule.size),
                        });
                    }
                }
            }
        });
    }
}
