//! Runs `score` and `classify` requests. The first path of the trie computes the prompt. The others then
//! find it in the prefix cache, and run side by side as forks.

use minnow_engine::{
    Result,
    scheduler::{PrefixCaching, ScheduledChunk, Scheduler, ScoredPositions},
};

use super::{Event, Model, RequestId};
use crate::{
    LoadedModel, ScoreRequest,
    chat::prompt::too_much_text,
    decode::scores::{Path, Scores},
};

pub struct ActiveScoring {
    pub id: RequestId,
    scores: Scores,
    prefix_caching: PrefixCaching,
    unstarted: std::vec::IntoIter<Path>,
    /// Each fork's path, with the depth of its next output. `None` once the fork has finished.
    forks: Vec<Option<Path>>,
}

impl ActiveScoring {
    /// Gives a fork the next path, or ends it if there is none.
    fn start_next_path(&mut self, fork: usize, scheduler: &mut Scheduler) {
        self.forks[fork] = self.unstarted.next();
        let Some(Path { tokens, depth }) = &self.forks[fork] else {
            return scheduler.remove_fork((self.id, fork));
        };
        let shared = self.scores.prompt.len() - 1;
        let positions = ScoredPositions { shared, first_output: shared + depth };
        let tokens = [&self.scores.prompt[..], tokens].concat();
        scheduler.score((self.id, fork), tokens, positions, self.prefix_caching);
    }

    fn add_fork(&mut self, scheduler: &mut Scheduler) {
        self.forks.push(None);
        self.start_next_path(self.forks.len() - 1, scheduler);
    }

    /// Records a chunk's outputs, of which `first` is the index in the batch. Returns whether all is scored.
    fn advance(
        &mut self,
        chunk: ScheduledChunk,
        first: usize,
        LoadedModel { backend, tokenizer, .. }: &mut LoadedModel,
        scheduler: &mut Scheduler,
    ) -> Result<bool> {
        let Some(path) = &mut self.forks[chunk.fork] else { return Ok(false) };
        for output in first..first + chunk.outputs {
            // Some models pad their output past the vocabulary.
            self.scores.record(&path.tokens[..path.depth], &backend.logits(output)[..tokenizer.len()])?;
            path.depth += 1;
        }
        if path.depth > path.tokens.len() {
            self.start_next_path(chunk.fork, scheduler);
        }
        // With no prefix cache, each fork would compute the prompt for itself.
        let max_forks = if self.prefix_caching.is_enabled { scheduler.max_running() } else { 1 };
        while self.forks.len() < max_forks && self.unstarted.len() > 0 {
            self.add_fork(scheduler);
        }
        Ok(self.forks.iter().all(Option::is_none))
    }
}

impl Model {
    /// Queues a request that ends with [`Event::Scored`].
    pub fn start_scoring(&mut self, id: RequestId, mut request: ScoreRequest) -> Result<()> {
        self.ensure_can_generate()?;
        let prefix_caching = self.prefix_caching(&request.request)?;
        let tokenizer = &self.loaded.tokenizer;
        if request.texts.iter().map(String::len).sum::<usize>() > self.text_limit() {
            return Err(too_much_text(&self.loaded));
        }
        if request.request.drops_oldest {
            // Joining a text to the prompt may add a token.
            let lengths = request.texts.iter().map(|text| tokenizer.encode(text, false).len() + 1);
            request.request.settings.max_tokens = lengths.max();
        }
        let prompt = self.prompt_builder(&request.request).fit_to_context()?;
        let scores = Scores::new(request, prompt.tokens, tokenizer)?;
        scores.ensure_within(self.loaded.placement.context_length)?;
        let unstarted = scores.paths().into_iter();
        let mut scoring = ActiveScoring { id, scores, prefix_caching, unstarted, forks: Vec::new() };
        scoring.add_fork(&mut self.scheduler);
        self.scorings.push(scoring);
        Ok(())
    }

    /// Runs one request to its end, for callers that may block and have no other request.
    pub fn score(&mut self, id: RequestId, request: ScoreRequest) -> Result<serde_json::Value> {
        self.start_scoring(id, request)?;
        self.run_until(id, |event| match event {
            Event::Scored(_, result) => Ok(Some(result)),
            _ => Ok(None),
        })
    }

    /// Takes the outputs of a chunk of `self.scorings[index]`. Returns the request's event, if it has ended.
    pub(super) fn record_scores(
        &mut self,
        index: usize,
        chunk: ScheduledChunk,
        first: usize,
    ) -> Option<Event> {
        let scoring = &mut self.scorings[index];
        let event = match scoring.advance(chunk, first, &mut self.loaded, &mut self.scheduler) {
            Ok(false) => return None,
            Ok(true) => Event::Scored(chunk.id, scoring.scores.to_json()),
            Err(error) => Event::Done(chunk.id, Err(error)),
        };
        self.cancel(chunk.id);
        Some(event)
    }
}
