//! `score` and `classify`: the log-probabilities of given continuations of one prompt.
//!
//! The continuations form a trie of tokens. The logits at a node score every token that follows it, so labels
//! of one token need only the prompt, and labels that start alike share those positions.

use minnow_engine::{Result, Token, bail, ensure, generation::log_sum_exp, tokenizer::Tokenizer};
use serde_json::{Map, Value, json};

use crate::{
    Fields, Input, Message, Request,
    fields::{invalid_value, one_or_more},
};

const MAX_CONTINUATIONS: usize = 10_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ScoreKind {
    /// Gives `[{ logprob, tokens }]`, in the order of the continuations.
    Score,
    /// Gives `[{ label, probability }]`, most likely first.
    Classify,
}

impl ScoreKind {
    fn noun(self) -> &'static str {
        match self {
            Self::Score => "continuations",
            Self::Classify => "labels",
        }
    }
}

#[derive(Clone, Debug)]
pub struct ScoreRequest {
    pub(crate) kind: ScoreKind,
    pub(crate) request: Request,
    pub(crate) texts: Vec<String>,
}

impl ScoreRequest {
    /// The options of a generation request that shape its prompt, or that choose how it is computed.
    pub const OPTIONS: [&str; 5] = ["tools", "thinking", "adapter", "overflow", "cachePrompt"];

    pub fn from_json(kind: ScoreKind, input: &Value, texts: &Value, options: &Value) -> Result<Self> {
        let expected = format!("a list of 1 to {MAX_CONTINUATIONS} strings that are not empty");
        let texts = one_or_more(texts, |text| (!text.is_empty()).then(|| text.to_owned()))
            .filter(|list| texts.is_array() && (1..=MAX_CONTINUATIONS).contains(&list.len()))
            .ok_or_else(|| invalid_value(kind.noun(), &expected, texts))?;
        let mut fields = Fields::of_options(options)?;
        let known =
            Self::OPTIONS.into_iter().filter_map(|name| Some((name.into(), fields.raw(name)?.clone())));
        let known = Value::Object(Map::from_iter(known));
        fields.finish()?;
        let mut request = Request::from_json(input, &known, 0)?;
        ensure!(
            !request.has_images(),
            InvalidArgument,
            "score and classify take no images; generate with a schema"
        );
        // A continuation is the start of the answer, even where a reply would start with reasoning.
        if request.prefill().is_none()
            && let Input::Messages(messages) = &mut request.input
        {
            messages.push(Message { is_prefix: true, ..Message::new("assistant", "") });
        }
        Ok(Self { kind, request, texts })
    }
}

struct Continuation {
    /// Its position in the request.
    index: usize,
    text: String,
    /// The tokens after [`Scores::prompt`].
    tokens: Vec<Token>,
    /// How many of those the request's prompt also has. There are some if another continuation merges with
    /// the prompt's last tokens, and this one does not.
    prompt_tokens: usize,
    /// `[tokens]`
    logprobs: Vec<f32>,
}

impl Continuation {
    /// The tokens that the model must read. No logits are needed after the last.
    fn inputs(&self) -> &[Token] {
        &self.tokens[..self.tokens.len() - 1]
    }

    fn logprob_from(&self, start: usize) -> f64 {
        self.logprobs[start..].iter().map(|&logprob| f64::from(logprob)).sum()
    }
}

/// A path from the trie's root to a leaf.
pub struct Path {
    pub tokens: Vec<Token>,
    /// The depth of the first node on it that is on no earlier path.
    pub depth: usize,
}

pub struct Scores {
    kind: ScoreKind,
    /// The tokens that come before every continuation. There is at least one.
    pub prompt: Vec<Token>,
    /// Sorted by their tokens, so those below a node of the trie are adjacent.
    continuations: Vec<Continuation>,
}

fn common_length(a: &[Token], b: &[Token]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}

impl Scores {
    /// Each text is tokenized together with the end of the prompt, unless the caller gave that as tokens.
    pub fn new(request: ScoreRequest, mut prompt: Vec<Token>, tokenizer: &Tokenizer) -> Result<Self> {
        let ScoreRequest { kind, request, texts } = request;
        let is_exact = matches!(request.input, Input::Tokens(_));
        let tail = tokenizer.prompt_tail(&prompt, if is_exact { prompt.len() } else { 1 });
        let mut continuations = Vec::new();
        for (index, text) in texts.into_iter().enumerate() {
            let tokens = tail.encode_with(&text);
            let prompt_tokens = common_length(&tokens, &prompt[tail.start..]);
            ensure!(prompt_tokens < tokens.len(), InvalidArgument, "{}[{index}] has no tokens", kind.noun());
            continuations.push(Continuation { index, text, tokens, prompt_tokens, logprobs: Vec::new() });
        }
        let unchanged = continuations.iter().map(|it| it.prompt_tokens).min().unwrap_or(0);
        prompt.truncate(tail.start + unchanged);
        for continuation in &mut continuations {
            continuation.tokens.drain(..unchanged);
            continuation.prompt_tokens -= unchanged;
            continuation.logprobs = vec![0.0; continuation.tokens.len()];
        }
        continuations.sort_unstable_by(|a, b| a.tokens.cmp(&b.tokens));
        let repeated = continuations.windows(2).find(|pair| pair[0].tokens == pair[1].tokens);
        if let (ScoreKind::Classify, Some(pair)) = (kind, repeated) {
            bail!(InvalidArgument, "the label {} is given twice", json!(pair[0].text));
        }
        Ok(Self { kind, prompt, continuations })
    }

    pub fn ensure_within(&self, context: usize) -> Result<()> {
        for Continuation { index, tokens, .. } in &self.continuations {
            let length = self.prompt.len() + tokens.len();
            ensure!(
                length <= context,
                ContextOverflow,
                "the prompt and {}[{index}] have {length} tokens, and the context only {context}; shorten \
                 them, or load the model with a larger contextLength",
                self.kind.noun()
            );
        }
        Ok(())
    }

    /// The fewest paths that pass through every node with a token after it, in depth-first order.
    pub fn paths(&self) -> Vec<Path> {
        let mut paths: Vec<Path> = Vec::new();
        for inputs in self.continuations.iter().map(Continuation::inputs) {
            let common = paths.last().map(|last| common_length(&last.tokens, inputs));
            match (paths.last_mut(), common) {
                (_, Some(common)) if common == inputs.len() => {}
                (Some(last), Some(common)) if common == last.tokens.len() => last.tokens = inputs.to_vec(),
                _ => paths.push(Path { tokens: inputs.to_vec(), depth: common.map_or(0, |it| it + 1) }),
            }
        }
        paths
    }

    /// Takes the logits that follow the prompt and then `node`.
    pub fn record(&mut self, node: &[Token], logits: &[f32]) -> Result<()> {
        let normaliser = log_sum_exp(logits);
        ensure!(
            logits.iter().fold(true, |finite, logit| finite & logit.is_finite()),
            CorruptModel,
            "the model's output is not finite, so its weights are damaged; download it again"
        );
        let first = self.continuations.partition_point(|continuation| continuation.tokens[..] <= *node);
        for continuation in
            self.continuations[first..].iter_mut().take_while(|it| it.tokens.starts_with(node))
        {
            continuation.logprobs[node.len()] = logits[continuation.tokens[node.len()] as usize] - normaliser;
        }
        Ok(())
    }

    /// For each label, the log-probability that the reply starts with it and with no longer label. Without
    /// the second condition, "very" would be at least as likely as "very good", whatever the model meant.
    fn label_logprobs(&self) -> Vec<f64> {
        let logprobs: Vec<_> = self.continuations.iter().map(|label| label.logprob_from(0)).collect();
        let mut own_shares = vec![1.0; logprobs.len()];
        let mut ancestors: Vec<usize> = Vec::new();
        for (index, label) in self.continuations.iter().enumerate() {
            while ancestors
                .pop_if(|last| !label.tokens.starts_with(&self.continuations[*last].tokens))
                .is_some()
            {}
            if let Some(&parent) = ancestors.last() {
                own_shares[parent] -= (logprobs[index] - logprobs[parent]).exp();
            }
            ancestors.push(index);
        }
        logprobs
            .iter()
            .zip(own_shares)
            .map(|(logprob, share): (_, f64)| logprob + share.max(0.0).ln())
            .collect()
    }

    /// The result, as the npm package gives it, once every path has been recorded.
    pub fn to_json(&self) -> Value {
        let mut results = vec![Value::Null; self.continuations.len()];
        if self.kind == ScoreKind::Score {
            for it in &self.continuations {
                let (logprob, tokens) = (it.logprob_from(it.prompt_tokens), &it.tokens[it.prompt_tokens..]);
                results[it.index] = json!({ "logprob": logprob, "tokens": tokens });
            }
            return results.into();
        }
        let logprobs = self.label_logprobs();
        let best = logprobs.iter().copied().fold(f64::MIN, f64::max);
        let total: f64 = logprobs.iter().map(|logprob| (logprob - best).exp()).sum();
        let mut ranked: Vec<_> = logprobs.into_iter().zip(&self.continuations).collect();
        ranked.sort_unstable_by(|a, b| b.0.total_cmp(&a.0).then(a.1.index.cmp(&b.1.index)));
        for (result, (logprob, label)) in results.iter_mut().zip(ranked) {
            *result = json!({ "label": label.text, "probability": (logprob - best).exp() / total });
        }
        results.into()
    }
}
