//! Splits examples into training and validation, and deals them into steps. The seed decides all of it.

use std::collections::BTreeSet;

use minnow_engine::{Result, bail, ensure, generation::Random};

use super::Training;
use crate::{
    corpus::{Corpus, Example},
    original::Original,
    pass::packed,
};

/// More would cost time and tell little more.
const MOST_VALIDATION_TOKENS: usize = 8192;
const LINES_NAMED: usize = 5;

pub struct Lessons {
    pub training: Vec<Example>,
    pub validation: Vec<Example>,
    /// For each step, numbers of training examples.
    pub steps: Vec<Vec<usize>>,
}

fn shuffled(count: usize, random: &mut Random) -> Vec<usize> {
    let mut order: Vec<_> = (0..count).collect();
    (1..count).rev().for_each(|at| order.swap(at, random.below(at + 1)));
    order
}

fn name_lines<'a>(examples: impl Iterator<Item = &'a Example>) -> Option<String> {
    let lines: BTreeSet<_> = examples.map(|example| example.line).collect();
    let named = lines.iter().take(LINES_NAMED).map(usize::to_string).collect::<Vec<_>>().join(", ");
    match lines.len() {
        0 => None,
        1 => Some(format!("line {named}")),
        2..=LINES_NAMED => Some(format!("lines {named}")),
        count => Some(format!("lines {named} and {} more", count - LINES_NAMED)),
    }
}

impl Lessons {
    pub fn read(settings: &Training, base: &Original, notes: &mut Vec<String>) -> Result<Self> {
        let (context, name) = (settings.context.min(base.spec.context_length), settings.data.display());
        let mut examples = Corpus::read(&settings.data, &base.header.metadata, context)?.examples;
        if settings.teacher.is_some() {
            // A teacher has something to say of every token.
            examples = examples.into_iter().map(Example::scored_throughout).collect();
        }
        if let Some(lines) = name_lines(examples.iter().filter(|example| example.scored.is_empty())) {
            bail!(InvalidArgument, "{name}, {lines}: there is no assistant's reply to learn from");
        }
        if let Some(lines) = name_lines(examples.iter().filter(|example| example.tokens.len() > context)) {
            let longest = examples.iter().map(|example| example.tokens.len()).max().unwrap_or(0);
            let finding =
                format!("{name}, {lines}: up to {longest} tokens, more than the context of {context}");
            examples.retain(|example| example.tokens.len() <= context);
            ensure!(!examples.is_empty(), ContextOverflow, "{finding}; raise --context");
            ensure!(settings.skips_long, ContextOverflow, "{finding}; raise --context, or give --skip-long");
            notes.push(format!("Skipped {finding}."));
        }

        // The examples of one chat stay together, or validation would see what training saw.
        let same_chat = |a: &Example, b: &Example| a.line == b.line && a.is_chat;
        let (groups, mut random) = (Vec::from_iter(examples.chunk_by(same_chat)), Random::new(settings.seed));
        let wanted = ((groups.len() as f64 * settings.validation).ceil() as usize).min(groups.len() - 1);
        let (mut training, mut validation, mut held_tokens) = (Vec::new(), Vec::new(), 0);
        for (place, group) in shuffled(groups.len(), &mut random).into_iter().map(|at| groups[at]).enumerate()
        {
            if place < wanted && held_tokens < MOST_VALIDATION_TOKENS {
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
            let groups = packed(&order, settings.batch_tokens, |&at| training[at].tokens.len());
            steps.extend(groups.into_iter().map(<[usize]>::to_vec));
        }
        steps.truncate(settings.steps.unwrap_or(usize::MAX));
        Ok(Self { training, validation, steps })
    }
}
