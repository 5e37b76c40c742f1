//! Evaluation: perplexity and KL divergence on a text (`perplexity`), pass rates on the user's own prompts
//! (`suite`), thresholds that gate a release (`gate`), and an HTML report (`report`).

mod checks;
mod gate;
mod perplexity;
mod report;
mod suite;

pub use self::{
    gate::{DEFAULT_CHUNK_TOKENS, Evaluation, Thresholds},
    perplexity::{Comparison, LOGIT_ROWS, Scores, ensure_same_vocabulary, evaluate},
};
