//! A randomised test of the scheduler, its block tables and the prefix cache. A mock KV cache stores, in each
//! slot and each recurrent state, the token prefix that produced it, so any row that reads another sequence's
//! data is caught.

use std::collections::{BTreeMap, HashMap, VecDeque};

use minnow_engine::{
    Token,
    batch::Batch,
    kv_cache::{KvCacheNeeds, KvCacheSize},
    limits::MAX_CHAINED_BATCHES,
    random::Random,
    scheduler::{PrefixCaching, ScheduledChunk, Scheduler},
    spec::AttentionMask,
};

/// Each sequence's tokens, which are chosen beforehand, and how many of them the scheduler has been given.
type LiveSequences = BTreeMap<u32, (Vec<Token>, usize)>;

#[derive(Default)]
struct MockKvCache {
    slots: HashMap<(bool, usize, usize), Vec<Token>>,
    states: HashMap<u32, Vec<Token>>,
}

impl MockKvCache {
    /// Like a real back end, it writes the keys and values of all rows before any row attends.
    fn run(&mut self, needs: KvCacheNeeds, batch: &Batch, chunks: &[ScheduledChunk], live: &LiveSequences) {
        let tokens = |sequence: usize| &live[&chunks[sequence].id].0;
        for mask in [AttentionMask::Causal].into_iter().chain(needs.window.map(AttentionMask::SlidingWindow))
        {
            let slot = |sequence, position| {
                let (page, slot) = batch.locate(sequence, position, mask);
                (mask == AttentionMask::Causal, page, slot)
            };
            for (sequence, position) in batch.rows.iter().map(|row| (row.sequence, row.position as usize)) {
                self.slots.insert(slot(sequence, position), tokens(sequence)[..=position].to_vec());
            }
            for row in &batch.rows {
                for seen in batch.attended_positions(row, mask) {
                    assert_eq!(self.slots[&slot(row.sequence, seen)], tokens(row.sequence)[..=seen]);
                }
            }
        }
        for (sequence, (block_table, rows)) in
            batch.sequence_rows().into_iter().enumerate().filter(|_| needs.has_state)
        {
            let before = block_table.state_in.map_or(&[][..], |state| &self.states[&state]);
            assert_eq!(before, &tokens(sequence)[..block_table.end - rows.len()]);
            let writers =
                batch.sequences.iter().filter(|other| Some(other.state_out) == block_table.state_in);
            assert_eq!(writers.count(), usize::from(block_table.state_in == Some(block_table.state_out)));
            self.states.insert(block_table.state_out, tokens(sequence)[..block_table.end].to_vec());
        }
    }
}

/// Returns how many tokens hit the prefix cache.
fn simulate(needs: KvCacheNeeds, context: usize, seed: u64) -> usize {
    let mut random = Random::new(seed);
    let sequences = 1 + random.below(4);
    let longest = context.min(200) - 20;
    let mut scheduler = Scheduler::new(needs, context, sequences);
    let size = needs.size(context, sequences);
    let mut cache = MockKvCache::default();
    let mut live = LiveSequences::new();
    let mut cached_tokens = 0;
    for step in 0.. {
        assert!(step < 5000, "seed {seed} makes no progress");
        if step < 40 && random.below(2) == 0 {
            let length = 1 + random.below(longest);
            let common = random.below(longest);
            let end = length + random.below((context - length).min(60));
            let tokens: Vec<_> =
                (0..end).map(|at| if at < common { 7 } else { random.below(2) as Token }).collect();
            scheduler.add(
                step,
                tokens[..length].to_vec(),
                PrefixCaching { is_enabled: random.below(4) > 0, adapter: 0 },
            );
            live.insert(step, (tokens, length));
        } else if step >= 40 && live.is_empty() {
            break;
        }
        let budget = 1 + random.below([40, 256][seed as usize % 2]);
        let (batch, chunks) = scheduler.schedule(budget);
        assert!(batch.rows.len() <= budget + chunks.len());
        assert_eq!(batch.rows.is_empty(), live.is_empty());
        for row in &batch.rows {
            let (tokens, known) = &live[&chunks[row.sequence].id];
            let position = row.position as usize;
            assert_eq!((row.token, row.wants_logits), (tokens[position], position + 1 == *known));
        }

        let mut in_flight = VecDeque::from([(batch, chunks)]);
        for ahead in 1..[0, 0, 3, MAX_CHAINED_BATCHES][random.below(4)] {
            let continues = |chunk: &ScheduledChunk| {
                chunk.outputs > 0 && live[&chunk.id].1 + ahead <= live[&chunk.id].0.len()
            };
            let last = &in_flight[ahead - 1].1;
            let source = |id| last.iter().position(|chunk| chunk.id == id && continues(chunk));
            let Some(next) = scheduler.schedule_chained(source) else { break };
            in_flight.push_back(next);
        }
        for (batch, chunks) in &in_flight {
            let required = batch.required_cache_size();
            assert!(required.pages <= size.pages && required.window_pages <= size.window_pages);
            assert!(required.states <= size.states.max(1));
            cache.run(needs, batch, chunks, &live);
        }
        for chunk in in_flight.into_iter().flat_map(|(_, chunks)| chunks) {
            let Some((tokens, known)) = live.get_mut(&chunk.id) else { continue };
            let is_cancelled = random.below(60) == 0;
            cached_tokens += scheduler.cached_tokens(chunk.id);
            if !is_cancelled {
                scheduler.complete(chunk);
            }
            if is_cancelled || (chunk.outputs > 0 && *known == tokens.len()) {
                scheduler.remove(chunk.id);
                live.remove(&chunk.id);
            } else if chunk.outputs > 0 {
                scheduler.append(chunk.id, &tokens[*known..=*known]);
                *known += 1;
            }
        }
    }
    assert_eq!(scheduler.in_use(), KvCacheSize::default(), "seed {seed} leaks pages");
    cached_tokens
}

#[test]
fn every_row_sees_its_own_history_whatever_is_shared_preempted_or_cancelled() {
    for (window, has_state) in
        [(None, false), (Some(1), false), (Some(23), false), (None, true), (Some(40), true)]
    {
        let needs = KvCacheNeeds { window, has_state, ..KvCacheNeeds::default() };
        // With the small context, pages run out. With the large one, the sliding window's pool is smaller
        // than the main pool.
        for (context, seeds) in [(96, 100), (4096, 15)] {
            assert!((0..seeds).map(|seed| simulate(needs, context, seed)).sum::<usize>() > 0, "{needs:?}");
        }
    }
}
