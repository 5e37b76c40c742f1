//! Sampling on the GPU against the engine's sampler: biases, penalties, masks and log-probabilities.

use minnow_conformance::harness::uniform;
use minnow_engine::{
    Token,
    backend::{Backend, Capacity},
    batch::Batch,
    generation::{Sampler, SamplerConfig, TokenLogprobs},
    plan::{Op, Plan},
    random::Random,
    sampling::SamplingParams,
};
use minnow_gpu::{Features, Gpu};

use super::{kernels::capacity, open, translation::translate_all};
use crate::support::assert_close;

const WIDTH: usize = 5000;
const OUTPUTS: usize = 40;

fn awkward_logits(output: usize, random: &mut Random) -> Vec<f32> {
    let mut logits = uniform(WIDTH, 8.0, random);
    match output % 4 {
        // Many ties, all below zero.
        0 => logits.iter_mut().for_each(|logit| *logit = logit.round() - 20.0),
        // The largest logits all fall to one thread, or in the padding.
        1 => logits.iter_mut().step_by(128).for_each(|logit| *logit += 9.0),
        2 => logits[WIDTH - 30..].iter_mut().for_each(|logit| *logit += 9.0),
        _ => {}
    }
    logits
}

/// A sampler that is part of the way through a reply.
fn random_sampler(vocab_size: usize, biases: usize, random: &mut Random) -> Sampler {
    let bias = |_| (random.below(vocab_size) as u32, [f32::NEG_INFINITY, 7.0, -1e9][random.below(3)]);
    let config = SamplerConfig {
        logit_bias: (0..biases.min(vocab_size / 2)).map(bias).collect(),
        temperature: [0.0, 0.7, 5.0, 1e-30][random.below(4)],
        top_k: [1, 2, 40, SamplingParams::MAX_TOP_K][random.below(4)],
        top_p: [0.0, 0.53, 0.957, 1.0][random.below(4)],
        min_p: [0.0, 0.8][random.below(2)],
        // Dividing by these is exact, so that ties stay ties.
        repeat_penalty: [1.0, 2.0, 0.5][random.below(3)],
        repeat_window: [0, 64, usize::MAX][random.below(3)],
        presence_penalty: [0.0, -3.0][random.below(2)],
        frequency_penalty: [0.0, 1.25][random.below(2)],
        seed: random.next_u64(),
    };
    let tokens: Vec<_> = (0..900).map(|_| random.below(vocab_size) as Token).collect();
    let mut sampler = Sampler::new(config, &tokens[..300]);
    tokens[300..].iter().for_each(|&token| sampler.accept(token));
    sampler
}

#[test]
#[cfg_attr(lacks_gpu, ignore = "it needs a GPU adapter")]
fn gpu_sampling_matches_the_sampler() {
    let device = open(Features::default());
    let ops = vec![Op::Receive { index: 0, out: 0 }, Op::KeepOutputRows];
    let plan = Plan { ops, buffers: vec![WIDTH], kept_buffers: vec![0], ..Plan::default() };
    let mut gpu = Gpu::new(&device, plan, Capacity { samples: true, ..capacity(OUTPUTS, 3) }).unwrap();
    let mut random = Random::new(10);
    for biases in [0, 3, 300] {
        let mut batch = Batch::default();
        let mut all = Vec::new();
        let mut expected = Vec::new();
        batch.push(&[0; OUTPUTS], 0, &[0, 1, 2], OUTPUTS);
        for output in 0..OUTPUTS {
            let mut logits = awkward_logits(output, &mut random);
            let vocab_size = [WIDTH - 10, WIDTH, 20][output % 3];
            let sampler = random_sampler(vocab_size, biases, &mut random);
            let mut params = sampler.sampling_params(vocab_size, 0, &[]).unwrap();
            let mut allowed = logits[..vocab_size].to_vec();
            if output % 5 == 0 {
                // The fifth output's mask bans every token.
                let word =
                    |_| if output == 5 { 0 } else { (random.next_u64() & random.next_u64()) as u32 | 1 };
                let mask = params.mask.insert((0..vocab_size.div_ceil(32)).map(word).collect());
                let banned = (0..vocab_size).filter(|token| mask[token / 32] >> (token % 32) & 1 == 0);
                banned.for_each(|token| allowed[token] = f32::NEG_INFINITY);
            }
            let mut token = sampler.sample(&mut allowed);
            if let Some(&non_finite) = [f32::NAN, f32::INFINITY, f32::NEG_INFINITY].get(output) {
                logits[random.below(WIDTH)] = non_finite;
                token = SamplingParams::NOT_FINITE;
            }
            params.top_logprobs = [None, Some(0), Some(100)][random.below(3)].filter(|_| biases > 0);
            let wanted = params.top_logprobs.filter(|_| (token as usize) < vocab_size);
            expected
                .push((token, wanted.map(|count| TokenLogprobs::new(&logits[..vocab_size], token, count))));
            batch.sampling_params.push(params);
            all.extend(logits);
        }
        assert_eq!(expected[5].0, SamplingParams::NO_CANDIDATE);
        batch.inputs.push(all);
        gpu.run(batch).unwrap();
        assert_eq!(gpu.samples().len(), OUTPUTS);
        for (output, (found, (token, logprobs))) in gpu.samples().iter().zip(expected).enumerate() {
            assert_eq!(found.token, token, "output {output} with {biases} biases");
            let Some(TokenLogprobs { logprob, top, .. }) = logprobs else { continue };
            assert_close(found.logprob.into(), logprob.into(), 1e-4, output);
            assert_eq!(found.top_logprobs.len(), top.len());
            for (found, wanted) in found.top_logprobs.iter().zip(top) {
                assert_eq!(found.0, wanted.0);
                assert_close(found.1.into(), wanted.1.into(), 1e-4, output);
            }
        }
    }
    translate_all(&device.shaders());
}
