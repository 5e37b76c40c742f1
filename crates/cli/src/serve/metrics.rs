//! The `/metrics` endpoint, in Prometheus's text format.

use serde_json::Value;

#[derive(Default)]
pub struct Counters {
    pub finished: usize,
    pub failed: usize,
    pub cancelled: usize,
    pub prompt_tokens: usize,
    pub cached_tokens: usize,
    pub completion_tokens: usize,
}

impl Counters {
    /// `stats` is the model's `stats()`.
    pub fn render(&self, stats: &Value) -> String {
        let mut text = String::new();
        let mut family = |name: &str, help: &str, label: &str, samples: &[(&str, f64)]| {
            let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
            text += &format!("# HELP minnow_{name} {help}\n# TYPE minnow_{name} {kind}\n");
            for (value, sample) in samples {
                let labels =
                    if label.is_empty() { String::new() } else { format!("{{{label}=\"{value}\"}}") };
                text += &format!("minnow_{name}{labels} {sample}\n");
            }
        };
        let stat = |path: &str| stats.pointer(path).and_then(Value::as_f64).unwrap_or_default();
        let outcomes = [("finished", self.finished), ("failed", self.failed), ("cancelled", self.cancelled)];
        let tokens = [
            ("prompt", self.prompt_tokens),
            ("cached", self.cached_tokens),
            ("completion", self.completion_tokens),
        ];
        let float = |(name, count): (&'static str, usize)| (name, count as f64);
        family("requests_total", "Requests that have ended.", "outcome", &outcomes.map(float));
        family(
            "tokens_total",
            "Tokens of finished replies. Prompt tokens include the cached ones.",
            "kind",
            &tokens.map(float),
        );
        let states = [("running", stat("/running")), ("waiting", stat("/waiting"))];
        family("requests", "Requests in the model.", "state", &states);
        family(
            "cache_pages_used",
            "KV cache pages that requests hold.",
            "",
            &[("", stat("/cachePages/used"))],
        );
        family("cache_pages", "KV cache pages in all.", "", &[("", stat("/cachePages/total"))]);
        family(
            "cache_evictions_total",
            "Pages evicted from the prefix cache.",
            "",
            &[("", stat("/evictedPages"))],
        );
        for (name, field) in
            [("first_token_seconds", "firstTokenMs"), ("between_tokens_seconds", "betweenTokensMs")]
        {
            let samples =
                ["p50", "p95", "p99"].map(|rank| (rank, stat(&format!("/{field}/{rank}")) / 1000.0));
            family(name, "Latency over the last 1,024 samples.", "percentile", &samples);
        }
        text
    }
}
