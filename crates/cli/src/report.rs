//! Formats each command's JSON result as text. With `--json` the result is printed as it is.

use serde_json::Value;

use crate::gpu_report;

pub fn number(value: &Value) -> f64 {
    value.as_f64().unwrap_or(f64::NAN)
}

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn megabytes(bytes: &Value) -> String {
    format!("{:.1} MB", number(bytes) / 1e6)
}

pub fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn fields(object: &Value) -> impl Iterator<Item = (&String, &Value)> {
    object.as_object().into_iter().flatten()
}

pub fn tokens(result: &Value) -> String {
    items(&result["tokens"]).map(Value::to_string).collect::<Vec<_>>().join(" ")
}

pub fn written_file(result: &Value) -> String {
    let notes: String = items(&result["notes"]).map(|note| format!("\n{}", text(note))).collect();
    format!("Wrote {} ({}){notes}", text(&result["path"]), megabytes(&result["bytes"]))
}

pub fn tensor_types(result: &Value) -> String {
    let line = |(name, kind): (&String, &Value)| {
        format!("  {name:<6}{:>5}{:>12}", number(&kind["tensors"]), megabytes(&kind["bytes"]))
    };
    fields(&result["tensorTypes"]).map(line).collect::<Vec<_>>().join("\n")
}

pub fn conversion(result: &Value) -> String {
    if let Some(projector) = result.get("projector") {
        return [result, projector].map(written_file).join("\n");
    }
    let Some(import) = result.get("import") else { return written_file(result) };
    let loss = match number(&import["addedError"]) {
        0.0 => "with no loss".into(),
        error => format!(
            "{} of them exactly. The added error is {:.3}% of the weights' size",
            import["exactMatrices"],
            100.0 * error
        ),
    };
    let matrices = &import["matrices"];
    let format = text(&import["format"]);
    format!(
        "Imported {matrices} matrices from {format}, {loss}\n{}\n{}",
        tensor_types(result),
        written_file(result)
    )
}

pub fn shards(result: &Value) -> String {
    items(&result["shards"]).map(written_file).collect::<Vec<_>>().join("\n")
}

pub fn key(result: &Value) -> String {
    format!(
        "Wrote {}. Keep it secret, and keep a copy.\nPublic key: {}",
        text(&result["path"]),
        text(&result["publicKey"])
    )
}

pub fn manifest(result: &Value) -> String {
    let manifest = &result["manifest"];
    let mut lines = vec![format!("Wrote {} with sequence {}", text(&result["path"]), manifest["sequence"])];
    let offer = |release: &Value| format!("  {} for {}%", release["version"], number(&release["rollout"]));
    lines.extend(items(&manifest["releases"]).map(offer));
    lines.extend(items(&manifest["revoked"]).map(|version| format!("  {version} is revoked")));
    lines.join("\n")
}

fn model_scores(result: &Value) -> String {
    let mut lines = Vec::new();
    if !result["scoredTokens"].is_null() {
        lines.push(format!(
            "Perplexity     {:.4} over {} tokens",
            number(&result["perplexity"]),
            result["scoredTokens"]
        ));
    }
    if !result["baselinePerplexity"].is_null() {
        lines.push(format!(
            "Baseline       {:.4}\nKL divergence  {:.5}\nSame top token {:.2}%",
            number(&result["baselinePerplexity"]),
            number(&result["kld"]),
            100.0 * number(&result["sameTop"])
        ));
    }
    if let Some(suite) = result.get("suite") {
        let tally = |tally: &Value| {
            format!("{} of {} ({:.1}%)", tally["passed"], tally["total"], 100.0 * number(&tally["passRate"]))
        };
        lines.push(format!("Suite          {}", tally(suite)));
        let groups = fields(&suite["groups"]).filter(|(name, _)| *name != "all");
        lines.extend(
            groups.map(|(name, group)| {
                format!("  {:<12} {}", name.replace(char::is_control, " "), tally(group))
            }),
        );
    }
    lines.extend(
        result["decodeTokensPerSecond"].as_f64().map(|rate| format!("Decode         {rate:.1} tokens/s")),
    );
    lines.join("\n")
}

pub fn scores(result: &Value) -> String {
    const FAILURES_SHOWN: usize = 10;
    let mut lines = vec![model_scores(result)];
    let failed = items(&result["suite"]["cases"]).filter(|case| case["passed"] == false);
    lines.extend(failed.take(FAILURES_SHOWN).map(|case| {
        format!(
            "Line {} failed: {:.100}",
            case["line"],
            text(&case["failures"][0]).replace(char::is_control, " ")
        )
    }));
    let others = items(&result["others"]).chain(result.get("baseline").filter(|it| !it["suite"].is_null()));
    lines.extend(others.map(|other| format!("\n{}\n{}", text(&other["model"]), model_scores(other))));
    lines.extend(items(&result["missed"]).map(|miss| format!("MISSED: {}", text(miss))));
    lines.join("\n")
}

pub fn inspection(result: &Value) -> String {
    const MAX_VALUE_CHARS: usize = 70;
    let mut lines = vec![
        format!("Architecture  {}", result["architecture"].as_str().unwrap_or("none").escape_debug()),
        format!("Parameters    {:.2} million", number(&result["parameters"]) / 1e6),
        format!("Size          {} in {} file(s)", megabytes(&result["fileBytes"]), result["shards"]),
        match result["unsupported"].as_str() {
            Some(reason) => format!("Cannot run    {}", reason.replace(char::is_control, " ")),
            None => format!(
                "Memory        {} with a context of {} (the model allows {})",
                megabytes(&result["memoryBytes"]),
                result["contextLength"],
                result["maxContextLength"]
            ),
        },
        "\nTensors".into(),
    ];
    lines.push(tensor_types(result));
    lines.push("\nMetadata".into());
    for (key, value) in fields(&result["metadata"]) {
        let value = value.to_string();
        let more = if value.chars().count() > MAX_VALUE_CHARS { "…" } else { "" };
        lines.push(format!("  {} = {value:.MAX_VALUE_CHARS$}{more}", key.escape_debug()));
    }
    lines.join("\n")
}

pub fn benchmark(result: &Value) -> String {
    const PLOT_WIDTH: f64 = 24.0;
    let or_unknown = |value: &Value, show: &dyn Fn(&Value) -> String| {
        if value.is_null() { "unknown".into() } else { show(value) }
    };
    let start = |key: &str| or_unknown(&result[key], &|ms| format!("{:.0} ms", number(ms)));
    let mut lines = vec![
        match result["backend"].as_str() {
            Some("webgpu") => {
                format!("{} ({})", text(&result["gpu"]["adapter"]), text(&result["gpu"]["features"]))
            }
            _ => format!(
                "{} on {} thread(s), and {} layer(s) on the GPU",
                text(&result["simd"]),
                result["threads"],
                result["gpuLayers"]
            ),
        },
        format!("Start to first token: {} cold, {} warm", start("coldStartMs"), start("warmStartMs")),
        format!(
            "Peak memory: {}, of which cache {}",
            or_unknown(&result["peakMemoryBytes"], &megabytes),
            megabytes(&result["cacheBytes"])
        ),
        format!("Memory bandwidth: {:.1} GB/s", number(&result["bandwidthBytesPerSecond"]) / 1e9),
        "\nprompt  runs  first token ms   between ms   prefill  decode".into(),
        "tokens           p50     p95    p50    p95  tokens/s  tokens/s".into(),
    ];
    let fastest =
        items(&result["results"]).map(|row| number(&row["decodeTokensPerSecond"])).fold(0.0, f64::max);
    for row in items(&result["results"]) {
        let first = &row["firstTokenMs"];
        let between = &row["betweenTokensMs"];
        let decode = number(&row["decodeTokensPerSecond"]);
        lines.push(format!(
            "{:>6}{:>6}{:>8.0}{:>8.0}{:>7.1}{:>7.1}{:>10.1}{decode:>8.1}  {}{}",
            number(&row["promptTokens"]),
            number(&row["runs"]),
            number(&first["p50"]),
            number(&first["p95"]),
            number(&between["p50"]),
            number(&between["p95"]),
            number(&row["prefillTokensPerSecond"]),
            "█".repeat((PLOT_WIDTH * decode / fastest).round() as usize),
            row["tokensPerJoule"].as_f64().map(|rate| format!("  {rate:.2} tokens/J")).unwrap_or_default(),
        ));
    }
    if !result["gpu"].is_null() {
        lines.extend(gpu_report::profile(&result["gpu"]));
    }
    lines.join("\n")
}

pub fn parity(result: &Value) -> String {
    let mut lines = vec![
        match result["adapter"].as_str() {
            Some(adapter) => format!("Adapter: {adapter}"),
            None => format!("SKIPPED the GPU: {}", text(&result["gpuSkipped"])),
        },
        format!(
            "Over {} tokens. An operation's worst relative error may be {}, plus {} times that of rounding to int8\n\
             where a back end does so. The mean KL divergence may be {}.",
            result["tokens"],
            result["limits"]["operation"],
            result["limits"]["rounding"],
            result["limits"]["kld"]
        ),
    ];
    for backend in items(&result["backends"]) {
        lines.push(format!(
            "\n{}: {}",
            text(&backend["name"]),
            if backend["passed"] == true { "ok" } else { "MISMATCH" }
        ));
        lines.extend(
            fields(&backend["operations"]).map(|(name, error)| format!("  {name:<26}{:.1e}", number(error))),
        );
        lines.push(format!("  {:<26}{:.1e}", "whole model (KL)", number(&backend["kld"])));
    }
    lines.join("\n")
}
