//! The scheduler against a model of the cache that stores which tokens led to each slot.

use std::collections::{BTreeMap, HashMap};

use minnow_engine::{Token, generation::Random, scheduler::Scheduler};

#[test]
fn every_row_sees_its_own_history_whatever_is_shared_preempted_or_cancelled() {
    const CAPACITY: usize = 96;
    let mut reused = 0;
    for seed in 0..200 {
        let mut random = Random::new(seed);
        let mut scheduler = Scheduler::new(CAPACITY, 1 + random.below(4));
        let mut slots: HashMap<(usize, usize), Vec<Token>> = HashMap::new();
        // Each sequence's tokens so far, and the length at which it ends.
        let mut live: BTreeMap<u32, (Vec<Token>, usize)> = BTreeMap::new();
        for step in 0.. {
            assert!(step < 5000, "seed {seed} makes no progress");
            if step < 40 && random.below(2) == 0 {
                let (length, common) = (1 + random.below(70), random.below(70));
                let tokens: Vec<_> =
                    (0..length).map(|at| if at < common { 7 } else { random.below(2) as Token }).collect();
                scheduler.add(step, tokens.clone(), random.below(4) > 0);
                live.insert(step, (tokens, length + random.below(CAPACITY - length)));
            } else if step >= 40 && live.is_empty() {
                break;
            }
            let budget = 1 + random.below(40);
            let (batch, shares) = scheduler.schedule(budget);
            assert!(batch.rows.len() <= budget + shares.len() && batch.pages_spanned() <= CAPACITY / 16);
            assert_eq!(batch.rows.is_empty(), live.is_empty());
            for row in &batch.rows {
                let (tokens, position) = (&live[&shares[row.sequence].id].0, row.position as usize);
                assert_eq!((row.token, row.wants_logits), (tokens[position], position + 1 == tokens.len()));
                slots.insert(batch.locate(row.sequence, position), tokens[..=position].to_vec());
                for earlier in 0..position {
                    assert_eq!(
                        slots[&batch.locate(row.sequence, earlier)],
                        tokens[..=earlier],
                        "seed {seed}"
                    );
                }
            }
            for share in shares {
                let is_cancelled = random.below(60) == 0;
                reused += scheduler.reused_tokens(share.id);
                if !is_cancelled {
                    scheduler.complete(share);
                }
                let (tokens, end) = live.get_mut(&share.id).unwrap();
                if is_cancelled || (share.gives_logits && tokens.len() >= *end) {
                    scheduler.remove(share.id);
                    live.remove(&share.id);
                } else if share.gives_logits {
                    tokens.push(random.below(2) as Token);
                    scheduler.append(share.id, tokens[tokens.len() - 1]);
                }
            }
        }
        assert_eq!(scheduler.pool().held(), 0, "seed {seed} leaks pages");
    }
    assert!(reused > 0);
}
