//! The sampler (temperature, top-k, top-p, min-p, penalties and token masks), and the streaming of text.

use minnow_engine::{
    ErrorCode, Result, Token,
    generation::{
        Constraint, Generation, GenerationConfig, Sampler, SamplerConfig, TextStream, TokenLogprobs,
        top_k_logits,
    },
    random::Random,
    tokenizer::Tokenizer,
};

use serde_json::json;

use crate::support::{assert_close, assert_refused, generate, load, tiny_file, tiny_header};

const PROBABILITIES: [f32; 5] = [0.1, 0.4, 0.05, 0.3, 0.15];

fn unfiltered() -> SamplerConfig {
    SamplerConfig { temperature: 1.0, top_k: 0, top_p: 1.0, ..SamplerConfig::default() }
}

fn sample(sampler: &mut Sampler, logits: &mut [f32]) -> u32 {
    let token = sampler.sample(logits);
    sampler.accept(token);
    token
}

#[track_caller]
fn assert_distribution(sampling: SamplerConfig, weights: [f64; 5]) {
    let mut sampler = Sampler::new(sampling, &[]);
    assert_frequencies(|| sample(&mut sampler, &mut PROBABILITIES.map(f32::ln)), weights);
}

#[track_caller]
fn assert_frequencies(mut draw: impl FnMut() -> Token, weights: [f64; 5]) {
    const DRAWS: usize = 40_000;
    let mut counts = [0; 5];
    for _ in 0..DRAWS {
        counts[draw() as usize] += 1;
    }
    for (count, weight) in counts.into_iter().zip(weights) {
        let tolerance = if weight == 0.0 { 0.0 } else { 0.01 };
        assert_close(
            f64::from(count) / DRAWS as f64,
            weight / weights.iter().sum::<f64>(),
            tolerance,
            counts,
        );
    }
}

#[test]
fn each_option_gives_the_distribution_it_should() {
    assert_distribution(unfiltered(), [0.1, 0.4, 0.05, 0.3, 0.15]);
    assert_distribution(
        SamplerConfig { temperature: 0.5, ..unfiltered() },
        [0.01, 0.16, 0.0025, 0.09, 0.0225],
    );
    assert_distribution(SamplerConfig { temperature: 0.0, ..unfiltered() }, [0.0, 1.0, 0.0, 0.0, 0.0]);
    assert_distribution(SamplerConfig { temperature: 1e-30, ..unfiltered() }, [0.0, 1.0, 0.0, 0.0, 0.0]);
    assert_distribution(SamplerConfig { top_k: 2, ..unfiltered() }, [0.0, 0.4, 0.0, 0.3, 0.0]);
    assert_distribution(SamplerConfig { top_p: 0.75, ..unfiltered() }, [0.0, 0.4, 0.0, 0.3, 0.15]);
    assert_distribution(SamplerConfig { top_p: 0.0, ..unfiltered() }, [0.0, 1.0, 0.0, 0.0, 0.0]);
    assert_distribution(SamplerConfig { min_p: 0.2, ..unfiltered() }, [0.1, 0.4, 0.0, 0.3, 0.15]);
    let logit_bias = vec![(1, f32::NEG_INFINITY), (2, 4f32.ln())];
    assert_distribution(SamplerConfig { logit_bias, ..unfiltered() }, [0.1, 0.0, 0.2, 0.3, 0.15]);
}

/// `PROBABILITIES` belong to five consecutive tokens, starting with this one.
const FIRST_TOKEN: Token = 40;

struct BanToken(Token);

impl Constraint for BanToken {
    fn allows(&mut self, token: Token) -> Result<bool> {
        Ok(token != self.0)
    }

    fn mask(&mut self) -> Result<Vec<u32>> {
        let mut words = vec![u32::MAX; 10];
        words[self.0 as usize / 32] ^= 1 << (self.0 % 32);
        Ok(words)
    }

    fn accept(&mut self, _: Token) -> Result<()> {
        Ok(())
    }
}

#[test]
fn a_constraint_gives_exactly_the_masked_distribution() {
    let tokenizer = Tokenizer::new(&tiny_header().metadata).unwrap();
    let mut logits = vec![-100.0; tokenizer.len()];
    logits[FIRST_TOKEN as usize..][..5].copy_from_slice(&PROBABILITIES.map(f32::ln));
    // The mask comes first, so top-k and top-p choose among what it leaves.
    let cases = [
        (1, unfiltered(), [0.1, 0.0, 0.05, 0.3, 0.15]),
        (1, SamplerConfig { top_k: 40, ..unfiltered() }, [0.1, 0.0, 0.05, 0.3, 0.15]),
        (1, SamplerConfig { top_k: 2, ..unfiltered() }, [0.0, 0.0, 0.0, 0.3, 0.15]),
        (2, SamplerConfig { top_k: 2, ..unfiltered() }, [0.0, 0.4, 0.0, 0.3, 0.0]),
        (2, SamplerConfig { top_k: 40, top_p: 0.72, ..unfiltered() }, [0.0, 0.4, 0.0, 0.3, 0.0]),
    ];
    for (banned, sampling, weights) in cases {
        for is_permissive in [false, true] {
            let settings = GenerationConfig { sampling: sampling.clone(), ..GenerationConfig::default() };
            let mut generation = Generation::new(settings, &tokenizer, &[], usize::MAX, true);
            generation.constraint = Some(Box::new(BanToken(FIRST_TOKEN + banned)));
            generation.is_permissive = is_permissive;
            let draw = || {
                generation.advance(&mut logits.clone(), &tokenizer).unwrap();
                generation.tokens.last().unwrap() - FIRST_TOKEN
            };
            assert_frequencies(draw, weights);
        }
    }
}

#[test]
fn penalties_follow_their_definitions() {
    let greedy = |sampling: SamplerConfig, prompt: &[u32], logits: [f32; 3]| {
        let mut sampler = Sampler::new(SamplerConfig { temperature: 0.0, ..sampling }, prompt);
        [(); 5].map(|()| sample(&mut sampler, &mut logits.clone()))
    };
    assert_eq!(
        greedy(SamplerConfig { presence_penalty: 1.5, ..unfiltered() }, &[0], [3.0, 2.0, 0.0]),
        [0, 1, 0, 0, 0]
    );
    assert_eq!(
        greedy(SamplerConfig { frequency_penalty: 0.7, ..unfiltered() }, &[0], [3.0, 2.0, 0.0]),
        [0, 0, 1, 0, 1]
    );
    assert_eq!(
        greedy(SamplerConfig { repeat_penalty: 2.0, ..unfiltered() }, &[0, 0], [3.0, 2.0, 0.0]),
        [1, 0, 0, 0, 0]
    );
    assert_eq!(
        greedy(SamplerConfig { repeat_penalty: 2.0, ..unfiltered() }, &[], [-2.0, -3.0, -9.0]),
        [0, 1, 0, 0, 0]
    );
}

#[test]
fn banning_every_token_is_an_error() {
    let banned: serde_json::Map<_, _> =
        (0..300).map(|token| (token.to_string(), json!("-Infinity"))).collect();
    let mut model = load(&[&tiny_file()], json!({})).unwrap();
    assert_refused(
        generate(&mut model, json!("hi"), json!({ "logitBias": banned })),
        ErrorCode::InvalidArgument,
        "no token",
    );
}

#[test]
fn top_k_selection_matches_a_full_sort() {
    let mut random = Random::new(3);
    let logits: Vec<f32> = (0..5000).map(|_| random.below(900) as f32).collect();
    let mut sorted: Vec<_> = (0..).zip(logits.iter().copied()).collect();
    sorted.sort_by(|a, b| b.1.total_cmp(&a.1));
    for count in [0, 1, 2, 40, 999, 5000, usize::MAX] {
        assert_eq!(top_k_logits(&logits, count), sorted[..count.min(5000)], "{count}");
    }
}

#[test]
fn logprobs_are_normalised() {
    let found = TokenLogprobs::new(&PROBABILITIES.map(|probability| probability.ln() + 50.0), 4, 2);
    assert_close(found.logprob.into(), 0.15f64.ln(), 1e-5, "chosen");
    assert_eq!(found.top.iter().map(|top| top.0).collect::<Vec<_>>(), [1, 3]);
}

/// The pieces that come out, and whether a stop string ended them.
fn stream(stops: &[&str], pieces: &[&[u8]]) -> (Vec<String>, bool) {
    let mut stream = TextStream::new(stops.iter().map(|&stop| stop.into()).collect());
    let mut out = Vec::new();
    for piece in pieces {
        out.push(String::new());
        if stream.push(piece, out.last_mut().unwrap()) {
            return (out, true);
        }
    }
    stream.finish(out.last_mut().unwrap());
    (out, false)
}

#[test]
fn streams_never_split_a_character() {
    assert_eq!(stream(&[], &[b"a\xf0\x9f", b"\x99", b"\x82\xc3", b"\xa9"]).0, ["a", "", "🙂", "é"]);
    assert_eq!(stream(&[], &[b"\xff", b"\xe2\x82", b"x", b"\xe2"]).0, ["\u{fffd}", "", "\u{fffd}x", ""]);
}

#[test]
fn stop_strings_span_tokens_and_never_leak() {
    assert_eq!(
        stream(&["END"], &[b"the E", b"N", b"Ding"]),
        (vec!["the ".into(), "".into(), "".into()], true)
    );
    assert_eq!(
        stream(&["END"], &[b"E", b"Nd", b" EN"]),
        (vec!["".into(), "ENd".into(), " EN".into()], false)
    );
    assert_eq!(stream(&["aab"], &[b"a", b"a", b"a", b"b"]).0.concat(), "a");
    assert_eq!(stream(&["c", "bcd"], &[b"abcd"]).0, ["a"]);
    assert_eq!(stream(&["é"], &[b"x\xc3", b"\xa9y"]), (vec!["x".into(), "".into()], true));
}

/// A top-k just under the vocabulary's size sorts it all, and leaves out only a banned token.
#[test]
fn with_no_top_k_a_partial_sort_draws_what_a_whole_one_does() {
    const SIZE: usize = 20_000;
    let mut random = Random::new(3);
    for seed in 0..60 {
        let spread = [1.0, 8.0, 30.0][seed as usize % 3];
        let mut logits: Vec<_> = (0..SIZE).map(|_| spread * random.uniform().powi(8) as f32).collect();
        logits[7] = f32::NEG_INFINITY;
        let (top_p, min_p) = [(1.0, 0.0), (0.9, 0.0), (1.0, 0.01), (0.3, 0.5)][random.below(4)];
        let draw = |top_k| {
            Sampler::new(SamplerConfig { top_k, top_p, min_p, seed, ..unfiltered() }, &[])
                .sample(&mut logits.clone())
        };
        assert_eq!(draw(0), draw(SIZE - 1), "{seed}");
    }
}
