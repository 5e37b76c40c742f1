//! Sampling on the GPU, so that only a four-byte token is read back instead of a row of logits. One dispatch
//! finds the top-k of each chunk of the vocabulary, and a second merges those and samples.

use minnow_engine::{
    Result, Token,
    limits::MAX_CHAINED_BATCHES,
    sampling::{Sample, SamplingParams},
};
use minnow_shaders::{ARGMAX, SAMPLE, TOP_K};

use super::Builder;
use crate::buffers::Buffer;

/// The logits that one workgroup of the first dispatch ranks.
const CHUNK_SIZE: usize = 2048;
/// One workgroup merges the chunks, with a thread for each. With a larger vocabulary, the host samples.
const MAX_CHUNKS: usize = 256;
const MAX_TOP_K: usize = SamplingParams::MAX_TOP_K;

/// The size of `Details` in `sample.wgsl`.
pub const DETAILS_BYTES: usize = 4 * (1 + 3 * MAX_TOP_K);

/// Decodes a token's `Details`. It keeps this many of the most likely tokens, if there are that many.
pub fn read_details(token: Token, bytes: &[u8], top_logprobs: usize) -> Sample {
    let words: Vec<u32> = bytes.as_chunks().0.iter().copied().map(u32::from_le_bytes).collect();
    let [top_k, top_tokens, logprobs] = [0, 1, 2].map(|list| &words[1 + list * MAX_TOP_K..][..MAX_TOP_K]);
    let tokens =
        |list: &[u32]| list.iter().copied().take_while(|&token| token != u32::MAX).collect::<Vec<_>>();
    let logprobs = logprobs.iter().copied().map(f32::from_bits);
    Sample {
        token,
        logprob: f32::from_bits(words[0]),
        top_logprobs: tokens(&top_tokens[..top_logprobs]).into_iter().zip(logprobs).collect(),
        top_k: tokens(top_k),
    }
}

impl Builder<'_> {
    /// Returns the buffer of details, unless the host must sample.
    pub(super) fn sampling(&mut self) -> Result<Option<Buffer>> {
        let chunks = self.plan.vocab_size().div_ceil(CHUNK_SIZE);
        if !(self.capacity.samples && self.drops_rows && chunks <= MAX_CHUNKS) {
            return Ok(None);
        }
        let outputs = self.capacity.outputs;
        let chunk_top_k =
            self.allocator.storage("the top-k lists", 2 * outputs * chunks, 8 * (MAX_TOP_K + 1))?;
        let history = self.allocator.storage("the chain's tokens", 2 * outputs, 4 * MAX_CHAINED_BATCHES)?;
        let details = self.allocator.storage("the log-probabilities", outputs, DETAILS_BYTES)?;
        let [mut top_k, mut sample] = ["top-k", "sample"].map(|name| {
            let mut kernel = self.with_rows(self.kernel(name));
            kernel
                .bind("sampling", self.inputs.sampling_params)
                .bind("logits", self.memory.buffers[self.plan.logits])
                .bind("chunk_top_k", chunk_top_k)
                .bind("history", history)
                .shader
                .param_u32("chunks", chunks)
                .param_u32("logits_stride", self.stride(self.plan.logits))
                .constant("MAX_TOP_K", MAX_TOP_K)
                .constant("MAX_CHAINED_BATCHES", MAX_CHAINED_BATCHES)
                .include(ARGMAX);
            kernel
        });
        top_k
            .bind("token_data", self.inputs.token_data)
            .shader
            .constant("CHUNK_SIZE", CHUNK_SIZE)
            .include(TOP_K);
        self.add(top_k, move |batch_size| {
            [chunks, batch_size.sampled_rows, 1 + usize::from(batch_size.wants_logprobs)]
        });
        sample
            .bind("sampled_tokens", self.sampled_tokens)
            .bind("details", details)
            .shader
            .constant("THREADS", MAX_CHUNKS)
            .constant("NOT_FINITE", SamplingParams::NOT_FINITE as usize)
            .constant("NO_CANDIDATE", SamplingParams::NO_CANDIDATE as usize)
            .include(SAMPLE);
        self.add(sample, |batch_size| [batch_size.sampled_rows, 1, 1]);
        Ok(Some(details))
    }
}
