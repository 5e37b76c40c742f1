//! Chooses tokens where the logits are, so that only four bytes of each come back.

use minnow_engine::{Result, generation::Choice};
use minnow_shaders::{CONTEST, DRAW, SHORTLIST};

use super::Builder;

/// The logits that a workgroup ranks.
const CHUNK: usize = 2048;
/// One workgroup merges the chunks, with a thread for each.
const MAX_CHUNKS: usize = 256;

impl Builder<'_> {
    pub(super) fn selection(&mut self) -> Result<()> {
        let chunks = self.plan.vocabulary().div_ceil(CHUNK);
        self.program.chooses = self.capacity.chooses && self.program.drops_rows && chunks <= MAX_CHUNKS;
        if !self.program.chooses {
            return Ok(());
        }
        let list_bytes = chunks * Choice::MAX_CANDIDATES * 8;
        let shortlists = self.allocator.storage("the shortlists", self.capacity.outputs, list_bytes)?;
        let [mut shortlist, mut draw] = ["shortlist", "draw"].map(|name| {
            let mut kernel = self.kernel(name, false, false);
            kernel
                .bind("choices", &self.tables.choices)
                .bind("shortlists", &shortlists)
                .shader
                .size("chunks", chunks)
                .constant("MAX_BIASES", Choice::MAX_BIASES)
                .constant("MAX_CANDIDATES", Choice::MAX_CANDIDATES)
                .include(CONTEST);
            kernel
        });
        shortlist.bind("logits", &self.memory.buffers[self.plan.logits]);
        shortlist
            .shader
            .constant("CHUNK", CHUNK)
            .size("logits_stride", self.stride(self.plan.logits))
            .include(SHORTLIST);
        self.add(shortlist, move |extent| [chunks, extent.choices, 1])?;
        draw.bind("chosen", &self.program.chosen)
            .shader
            .constant("THREADS", MAX_CHUNKS)
            .constant("NOT_FINITE", Choice::NOT_FINITE as usize)
            .constant("NO_CANDIDATE", Choice::NO_CANDIDATE as usize)
            .include(DRAW);
        self.add(draw, |extent| [extent.choices, 1, 1])
    }
}
