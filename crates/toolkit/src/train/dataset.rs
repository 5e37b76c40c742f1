//! The training dataset: splits a corpus into training and validation sets, and shuffles it into batches. The seed
//! determines all of it.

use std::collections::BTreeSet;

use minnow_engine::{Result, bail, ensure, random::Random};

use super::Training;
use crate::common::{
    corpus::{Corpus, Example},
    model_file::SourceModel,
    segments::batches::pack_sequences,
};

/// A larger validation set would cost time and add little precision.
const MAX_VALIDATION_TOKENS: usize = 8192;
const MAX_LINES_LISTED: usize = 5;

pub struct Dataset {
    pub training: Vec<Example>,
    pub validation: Vec<Example>,
    /// For each optimizer step, the indices of its training examples.
    pub steps: Vec<Vec<usize>>,
}

fn shuffled(count: usize, random: &mut Random) -> Vec<usize> {
    let mut order: Vec<_> = (0..count).collect();
    (1..count).rev().for_each(|at| order.swap(at, random.below(at + 1)));
    order
}

fn list_lines<'a>(examples: impl Iterator<Item = &'a Example>) -> Option<String> {
    let lines: BTreeSet<_> = examples.map(|example| example.line).collect();
    let named = lines.iter().take(MAX_LINES_LISTED).map(usize::to_string).collect::<Vec<_>>().join(", ");
    match lines.len() {
        0 => None,
        1 => Some(format!("line {named}")),
        2..=MAX_LINES_LISTED => Some(format!("lines {named}")),
        count => Some(format!("lines {named} and {} more", count - MAX_LINES_LISTED)),
    }
}

impl Dataset {
    pub fn read(settings: &Training, base: &SourceModel, notes: &mut Vec<String>) -> Result<Self> {
        let context = settings.context.min(base.spec.context_length);
        let name = settings.data.display();
        let mut examples =
            Corpus::read(&settings.data, settings.data_format, &base.header.metadata, context)?.examples;
        if settings.teacher.is_some() {
            // Distillation has a target at every token, and not only in the assistant's turns.
            examples = examples.into_iter().map(Example::with_loss_on_all_tokens).collect();
        }
        if let Some(lines) = list_lines(examples.iter().filter(|example| example.scored.is_empty())) {
            bail!(InvalidArgument, "{name}, {lines}: there is no assistant's reply to learn from");
        }
        if let Some(lines) = list_lines(examples.iter().filter(|example| example.tokens.len() > context)) {
            let longest = examples.iter().map(|example| example.tokens.len()).max().unwrap_or(0);
            let finding =
                format!("{name}, {lines}: up to {longest} tokens, more than the context of {context}");
            examples.retain(|example| example.tokens.len() <= context);
            ensure!(!examples.is_empty(), ContextOverflow, "{finding}; raise --context");
            ensure!(settings.skips_long, ContextOverflow, "{finding}; raise --context, or give --skip-long");
            notes.push(format!("Skipped {finding}."));
        }

        // The examples of one chat stay together, or training data would leak into validation.
        let same_chat = |a: &Example, b: &Example| a.line == b.line && a.is_chat;
        let groups = Vec::from_iter(examples.chunk_by(same_chat));
        let mut random = Random::new(settings.seed);
        let wanted = ((groups.len() as f64 * settings.validation).ceil() as usize).min(groups.len() - 1);
        let mut training = Vec::new();
        let mut validation = Vec::new();
        let mut held_tokens = 0;
        for (rank, group) in shuffled(groups.len(), &mut random).into_iter().map(|at| groups[at]).enumerate()
        {
            if rank < wanted && held_tokens < MAX_VALIDATION_TOKENS {
                held_tokens += group.iter().map(|example| example.tokens.len()).sum::<usize>();
                validation.extend_from_slice(group);
            } else {
                training.extend_from_slice(group);
            }
        }
        let mut steps = Vec::new();
        for epoch in 0.. {
            if settings.steps.map_or(epoch >= settings.epochs, |wanted| steps.len() >= wanted) {
                break;
            }
            let order = shuffled(training.len(), &mut random);
            let groups = pack_sequences(&order, settings.batch_tokens, |&at| training[at].tokens.len());
            steps.extend(groups.into_iter().map(<[usize]>::to_vec));
        }
        steps.truncate(settings.steps.unwrap_or(usize::MAX));
        Ok(Self { training, validation, steps })
    }
}
