//! Sampling on the GPU, so that only a four-byte token is read back instead of a row of logits. One dispatch
//! finds the top-k of each chunk of the vocabulary, and a second merges those and samples.

use minnow_engine::{Result, batch::SamplingParams};
use minnow_shaders::{ARGMAX, SAMPLE, TOP_K};

use super::Builder;

/// The logits that one workgroup of the first dispatch ranks.
const CHUNK_SIZE: usize = 2048;
/// One workgroup merges the chunks, with a thread for each. With a larger vocabulary, the host samples.
const MAX_CHUNKS: usize = 256;

impl Builder<'_> {
    pub(super) fn sampling(&mut self) -> Result<()> {
        let chunks = self.plan.vocab_size().div_ceil(CHUNK_SIZE);
        self.program.samples = self.capacity.samples && self.program.drops_rows && chunks <= MAX_CHUNKS;
        if !self.program.samples {
            return Ok(());
        }
        let list_bytes = chunks * SamplingParams::MAX_TOP_K * 8;
        let chunk_top_k = self.allocator.storage("the top-k lists", self.capacity.outputs, list_bytes)?;
        let [mut top_k, mut sample] = ["top-k", "sample"].map(|name| {
            let mut kernel = self.kernel(name, false, false);
            kernel
                .bind("sampling", &self.inputs.sampling_params)
                .bind("chunk_top_k", &chunk_top_k)
                .shader
                .param_u32("chunks", chunks)
                .constant("MAX_BIASES", SamplingParams::MAX_BIASES)
                .constant("MAX_TOP_K", SamplingParams::MAX_TOP_K)
                .include(ARGMAX);
            kernel
        });
        top_k.bind("logits", &self.memory.buffers[self.plan.logits]);
        top_k
            .shader
            .constant("CHUNK_SIZE", CHUNK_SIZE)
            .param_u32("logits_stride", self.stride(self.plan.logits))
            .include(TOP_K);
        self.add(top_k, move |batch_size| [chunks, batch_size.sampled_rows, 1])?;
        sample
            .bind("sampled_tokens", &self.program.sampled_tokens)
            .shader
            .constant("THREADS", MAX_CHUNKS)
            .constant("NOT_FINITE", SamplingParams::NOT_FINITE as usize)
            .constant("NO_CANDIDATE", SamplingParams::NO_CANDIDATE as usize)
            .include(SAMPLE);
        self.add(sample, |batch_size| [batch_size.sampled_rows, 1, 1])
    }
}
