//! Formats the results about a GPU as text.

use serde_json::Value;

use crate::report::{items, number, text};

fn software_warning(gpu: &Value) -> Option<String> {
    (gpu["isSoftware"] == true)
        .then(|| "\nThis adapter is software, so these figures say nothing about a GPU.".into())
}

pub fn profile(gpu: &Value) -> Vec<String> {
    let reads = |rate: &Value, fraction: &Value| {
        format!("{:.1} GB/s, {:.0}%", number(rate) / 1e9, 100.0 * number(fraction))
    };
    let mut lines = vec![
        format!("\nGPU copy, read plus write: {:.1} GB/s", number(&gpu["copyBytesPerSecond"]) / 1e9),
        format!("Decode reads {} of that", reads(&gpu["decodeBytesPerSecond"], &gpu["decodeShareOfCopy"])),
    ];
    for step in [&gpu["decode"], &gpu["prefill"]] {
        lines.push(format!(
            "\n      ms  dispatches  {:<18}  kernel, in a step of {} row(s)",
            "weights read", step["rows"]
        ));
        for kernel in items(&step["kernels"]) {
            let rate = &kernel["bytesPerSecond"];
            let read = if rate.is_null() { String::new() } else { reads(rate, &kernel["shareOfCopy"]) };
            let ms = number(&kernel["ms"]);
            let dispatches = number(&kernel["dispatches"]);
            lines.push(format!("{ms:>8.3}{dispatches:>12}  {read:<18}  {}", text(&kernel["name"])));
        }
    }
    lines.extend(software_warning(gpu));
    lines
}

pub fn tuning(result: &Value) -> String {
    let mut lines = vec![format!("{} ({})", text(&result["adapter"]), text(&result["features"]))];
    for kernel in items(&result["kernels"]) {
        lines.push(format!("\n{}: {}", text(&kernel["kernel"]), text(&kernel["shape"])));
        for (index, candidate) in items(&kernel["candidates"]).enumerate() {
            lines.push(format!(
                "{} {:>12}  {:<7}  {}{}",
                if kernel["chosen"] == index { '*' } else { ' ' },
                candidate["ms"].as_f64().map(|ms| format!("{ms:.4} ms")).unwrap_or_default(),
                text(&candidate["check"]),
                text(&candidate["name"]),
                candidate["lanes"].as_u64().map(|lanes| format!(", {lanes} lanes")).unwrap_or_default(),
            ));
        }
    }
    lines.push(format!("\n* is chosen. A readback takes {:.2} ms.", number(&result["readbackMs"])));
    for (name, rates) in [("GPU", &result["gpu"]), ("CPU", &result["cpu"])] {
        let [prefill, decode] =
            ["prefillTokensPerSecond", "decodeTokensPerSecond"].map(|key| number(&rates[key]));
        let estimate =
            format!("Estimated on the {name}: {prefill:.1} tokens/s in prefill, and {decode:.1} in decode");
        lines.extend(rates.is_object().then_some(estimate));
    }
    lines.extend(software_warning(result));
    lines.join("\n")
}

pub fn shaders(result: &Value) -> String {
    format!("Wrote {} shaders to {}", items(&result["files"]).count(), text(&result["folder"]))
}
