//! Guesses a lone stream's next tokens, so that one step can check several.
//!
//! Each token is still sampled from the model's own logits with its own random number. A guess only decides whether the
//! next row's logits are of use. So the reply is the one that there would be without guesses.

mod draft;
mod lookup;
mod payoff;

use std::task::{Poll, Waker, ready};

use minnow_engine::{Result, Token, generation::Generation, scheduler::MAX_GUESSES};

pub use self::draft::Draft;
use self::payoff::Payoff;
use crate::{Clock, RequestId};

/// Guesses of one grade are right about as often as each other. The higher, the more often.
type Grade = usize;
const GRADES: usize = 7;

#[derive(Clone, Copy)]
struct Guess {
    token: Token,
    grade: Grade,
}

#[derive(Default)]
pub struct Speculator {
    /// Without one, guesses are looked up in the context.
    pub draft: Option<Draft>,
    payoff: Payoff,
    /// The latest guesses, with whose they are. Those that were not worth checking are kept too, to learn from.
    guesses: Option<(RequestId, Vec<Guess>)>,
}

impl Speculator {
    pub fn forget(&mut self, id: RequestId) {
        self.guesses.take_if(|(owner, _)| *owner == id);
        self.draft.iter_mut().for_each(|draft| draft.forget(id));
    }

    /// Whether to wait for the stream's tokens and guess, and not to queue more steps on a GPU.
    pub fn is_keen(&mut self, id: RequestId, tokens: &[Token]) -> bool {
        if let Some(draft) = &self.draft {
            return self.payoff.may_draft(draft.unread(id, tokens));
        }
        self.payoff.worth_checking(&self.guesses.insert((id, lookup::guesses(tokens))).1) > 0
    }

    /// The guesses to check after `tokens`.
    pub fn poll(
        &mut self,
        (id, tokens): (RequestId, &[Token]),
        generation: &Generation,
        clock: Clock,
        waker: &Waker,
    ) -> Poll<Result<Vec<Token>>> {
        let most = MAX_GUESSES.min(generation.tokens_left() - 1);
        let guesses = match &mut self.draft {
            _ if most == 0 => Vec::new(),
            None => lookup::guesses(tokens),
            Some(draft) if !draft.is_busy(id, tokens) && !self.payoff.may_draft(draft.unread(id, tokens)) => {
                Vec::new()
            }
            Some(draft) => {
                ready!(draft.poll((id, tokens), generation, most, &mut self.payoff, clock, waker))?
            }
        };
        let checked = &guesses[..self.payoff.worth_checking(&guesses[..most.min(guesses.len())])];
        let checked = checked.iter().map(|guess| guess.token).collect();
        self.guesses = Some((id, guesses));
        Poll::Ready(Ok(checked))
    }

    /// Hears what a lone stream's step gave, how many guesses it checked, and how long it took.
    pub fn learn(&mut self, id: RequestId, tokens: &[Token], checked: usize, ms: f64) {
        let guesses =
            self.guesses.take().filter(|(owner, _)| *owner == id).map_or(Vec::new(), |(_, guesses)| guesses);
        for (guess, &token) in guesses.iter().zip(tokens) {
            self.payoff.record_guess(guess.grade, guess.token == token);
        }
        self.payoff.record_step(checked, ms);
        if self.draft.is_some() {
            self.payoff.record_round(guesses.len(), checked, tokens.len());
        }
    }
}
