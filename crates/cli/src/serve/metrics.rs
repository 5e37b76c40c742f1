//! The `/metrics` endpoint, in Prometheus's text format.

use minnow_runtime::Reply;
use serde_json::Value;

use super::served_model::ServedModel;

#[derive(Default)]
pub struct Counters {
    pub cancelled: usize,
    finished: usize,
    failed: usize,
    prompt_tokens: usize,
    cached_tokens: usize,
    completion_tokens: usize,
}

impl Counters {
    pub fn count_end(&mut self, has_finished: bool) {
        *if has_finished { &mut self.finished } else { &mut self.failed } += 1;
    }

    pub fn count_tokens(&mut self, reply: &Reply) {
        self.prompt_tokens += reply.prompt_tokens;
        self.cached_tokens += reply.cached_tokens;
        self.completion_tokens += reply.tokens.len();
    }
}

/// One model's samples of a metric.
struct Family {
    name: &'static str,
    help: &'static str,
    /// Empty if there is only one sample.
    label: &'static str,
    /// Each with its value of the label.
    samples: Vec<(&'static str, f64)>,
}

fn families(counters: &Counters, stats: &Value) -> Vec<Family> {
    let family = |name, help, label, samples: &[_]| Family { name, help, label, samples: samples.to_vec() };
    let stat = |path: &str| stats.pointer(path).and_then(Value::as_f64).unwrap_or_default();
    let float = |(name, count): (&'static str, usize)| (name, count as f64);
    let outcomes =
        [("finished", counters.finished), ("failed", counters.failed), ("cancelled", counters.cancelled)];
    let tokens = [
        ("prompt", counters.prompt_tokens),
        ("cached", counters.cached_tokens),
        ("completion", counters.completion_tokens),
    ];
    let states = [("running", stat("/running")), ("waiting", stat("/waiting"))];
    let latency = |name, field| {
        let samples = ["p50", "p95", "p99"].map(|rank| (rank, stat(&format!("/{field}/{rank}")) / 1000.0));
        family(name, "Latency over the last 1,024 samples.", "percentile", &samples)
    };
    vec![
        family("requests_total", "Requests that have ended.", "outcome", &outcomes.map(float)),
        family(
            "tokens_total",
            "Tokens of finished replies. Prompt tokens include the cached ones.",
            "kind",
            &tokens.map(float),
        ),
        family("requests", "Requests in the model.", "state", &states),
        family(
            "cache_pages_used",
            "KV cache pages that requests hold.",
            "",
            &[("", stat("/cachePages/used"))],
        ),
        family("cache_pages", "KV cache pages in all.", "", &[("", stat("/cachePages/total"))]),
        family(
            "cache_evictions_total",
            "Pages evicted from the prefix cache.",
            "",
            &[("", stat("/evictedPages"))],
        ),
        latency("first_token_seconds", "firstTokenMs"),
        latency("between_tokens_seconds", "betweenTokensMs"),
    ]
}

/// Leaves out a label with no name.
fn format_labels(labels: &[(&str, &str)]) -> String {
    let escape = |value: &str| value.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n");
    let named = labels.iter().filter(|(name, _)| !name.is_empty());
    let pairs = Vec::from_iter(named.map(|(name, value)| format!("{name}=\"{}\"", escape(value))));
    if pairs.is_empty() { String::new() } else { format!("{{{}}}", pairs.join(",")) }
}

/// With several models, each sample has a `model` label.
pub fn render(models: &[ServedModel]) -> String {
    let model_label = if models.len() > 1 { "model" } else { "" };
    let all = Vec::from_iter(models.iter().map(|model| families(&model.counters, &model.stats())));
    let mut text = String::new();
    for (index, Family { name, help, label, .. }) in all.iter().take(1).flatten().enumerate() {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        text += &format!("# HELP minnow_{name} {help}\n# TYPE minnow_{name} {kind}\n");
        for (model, families) in models.iter().zip(&all) {
            for (value, sample) in &families[index].samples {
                let labels = format_labels(&[(model_label, &model.name), (label, value)]);
                text += &format!("minnow_{name}{labels} {sample}\n");
            }
        }
    }
    text
}
