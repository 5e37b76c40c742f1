//! The scheduler against a model of the cache that stores which tokens led to each slot and each state.

use std::collections::{BTreeMap, HashMap, VecDeque};

use minnow_engine::{
    Token,
    backend::{Batch, MAX_CHAIN},
    generation::Random,
    pages::{CacheNeeds, CacheSize},
    scheduler::{Reuse, Scheduler, Share},
    spec::Reach,
};

/// Each sequence's tokens, which are chosen beforehand, and how many of them the scheduler has been given.
type Live = BTreeMap<u32, (Vec<Token>, usize)>;

#[derive(Default)]
struct Cache {
    slots: HashMap<(bool, usize, usize), Vec<Token>>,
    states: HashMap<u32, Vec<Token>>,
}

impl Cache {
    /// As a back end, it writes all of a batch's rows before any attends.
    fn run(&mut self, needs: CacheNeeds, batch: &Batch, shares: &[Share], live: &Live) {
        let tokens = |sequence: usize| &live[&shares[sequence].id].0;
        for reach in [Reach::Past].into_iter().chain(needs.window.map(Reach::Window)) {
            let slot = |sequence, position| {
                let (page, slot) = batch.locate(sequence, position, reach);
                (reach == Reach::Past, page, slot)
            };
            for (sequence, position) in batch.rows.iter().map(|row| (row.sequence, row.position as usize)) {
                self.slots.insert(slot(sequence, position), tokens(sequence)[..=position].to_vec());
            }
            for row in &batch.rows {
                for seen in batch.visible(row, reach) {
                    assert_eq!(self.slots[&slot(row.sequence, seen)], tokens(row.sequence)[..=seen]);
                }
            }
        }
        for (sequence, (places, rows)) in batch.runs().into_iter().enumerate().filter(|_| needs.has_state) {
            let before = places.state_before.map_or(&[][..], |state| &self.states[&state]);
            assert_eq!(before, &tokens(sequence)[..places.end - rows.len()]);
            let writers =
                batch.sequences.iter().filter(|other| Some(other.state_after) == places.state_before);
            assert_eq!(writers.count(), usize::from(places.state_before == Some(places.state_after)));
            self.states.insert(places.state_after, tokens(sequence)[..places.end].to_vec());
        }
    }
}

/// Returns how many tokens were reused.
fn simulate(needs: CacheNeeds, context: usize, seed: u64) -> usize {
    let mut random = Random::new(seed);
    let (sequences, longest) = (1 + random.below(4), context.min(200) - 20);
    let (mut scheduler, size) = (Scheduler::new(needs, context, sequences), needs.size(context, sequences));
    let (mut cache, mut live, mut reused) = (Cache::default(), Live::new(), 0);
    for step in 0.. {
        assert!(step < 5000, "seed {seed} makes no progress");
        if step < 40 && random.below(2) == 0 {
            let (length, common) = (1 + random.below(longest), random.below(longest));
            let end = length + random.below((context - length).min(60));
            let tokens: Vec<_> =
                (0..end).map(|at| if at < common { 7 } else { random.below(2) as Token }).collect();
            scheduler.add(
                step,
                tokens[..length].to_vec(),
                Reuse { shares_pages: random.below(4) > 0, adapter: 0 },
            );
            live.insert(step, (tokens, length));
        } else if step >= 40 && live.is_empty() {
            break;
        }
        let budget = 1 + random.below([40, 256][seed as usize % 2]);
        let (batch, shares) = scheduler.schedule(budget);
        assert!(batch.rows.len() <= budget + shares.len());
        assert_eq!(batch.rows.is_empty(), live.is_empty());
        for row in &batch.rows {
            let ((tokens, known), position) = (&live[&shares[row.sequence].id], row.position as usize);
            assert_eq!((row.token, row.wants_logits), (tokens[position], position + 1 == *known));
        }

        let mut flights = VecDeque::from([(batch, shares)]);
        for ahead in 1..[0, 0, 3, MAX_CHAIN][random.below(4)] {
            let goes_on =
                |share: &Share| share.outputs > 0 && live[&share.id].1 + ahead <= live[&share.id].0.len();
            let last = &flights[ahead - 1].1;
            let source = |id| last.iter().position(|share| share.id == id && goes_on(share));
            let Some(flight) = scheduler.schedule_ahead(source) else { break };
            flights.push_back(flight);
        }
        for (batch, shares) in &flights {
            let spanned = batch.spanned();
            assert!(spanned.pages <= size.pages && spanned.window_pages <= size.window_pages);
            assert!(spanned.states <= size.states.max(1));
            cache.run(needs, batch, shares, &live);
        }
        for share in flights.into_iter().flat_map(|flight| flight.1) {
            let Some((tokens, known)) = live.get_mut(&share.id) else { continue };
            let is_cancelled = random.below(60) == 0;
            reused += scheduler.reused_tokens(share.id);
            if !is_cancelled {
                scheduler.complete(share);
            }
            if is_cancelled || (share.outputs > 0 && *known == tokens.len()) {
                scheduler.remove(share.id);
                live.remove(&share.id);
            } else if share.outputs > 0 {
                scheduler.append(share.id, &tokens[*known..=*known]);
                *known += 1;
            }
        }
    }
    assert_eq!(scheduler.held(), CacheSize::default(), "seed {seed} leaks pages");
    reused
}

#[test]
fn every_row_sees_its_own_history_whatever_is_shared_preempted_or_cancelled() {
    for (window, has_state) in
        [(None, false), (Some(1), false), (Some(23), false), (None, true), (Some(40), true)]
    {
        let needs = CacheNeeds { window, has_state, is_whole: false };
        // In the small context pages run out. In the large one there are fewer window pages than others.
        for (context, seeds) in [(96, 100), (4096, 15)] {
            assert!((0..seeds).map(|seed| simulate(needs, context, seed)).sum::<usize>() > 0, "{needs:?}");
        }
    }
}
