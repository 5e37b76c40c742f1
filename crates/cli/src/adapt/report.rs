//! Formats the JSON results of `quantize`, `prune` and `finetune` as text.

use serde_json::Value;

use crate::report::{items, number, tensor_types, text, written_file};

pub fn quantization(result: &Value) -> String {
    format!(
        "Tensors, by the method {}\n{}\n{}",
        text(&result["method"]),
        tensor_types(result),
        written_file(result)
    )
}

pub fn pruning(result: &Value) -> String {
    let removed = &result["removed"];
    format!(
        "Removed {:.1}% of the layers' parameters: {} layer(s), and from each other {} channel(s) and {} head group(s)\n{}",
        100.0 * number(&result["ratio"]),
        items(&removed["layers"]).count(),
        removed["channels"],
        removed["headGroups"],
        written_file(result)
    )
}

pub fn training(result: &Value) -> String {
    let mut lines = vec![format!(
        "{} steps on {} examples, at {:.0} tokens a second",
        result["steps"],
        result["examples"],
        number(&result["tokensPerSecond"])
    )];
    if result["resumedAt"] != 0 {
        lines.push(format!("Resumed from the checkpoint at step {}", result["resumedAt"]));
    }
    for (label, loss) in [("Training", &result["loss"]), ("Validation", &result["validationLoss"])] {
        let change = || {
            format!("{label} loss went from {:.4} to {:.4}", number(&loss["first"]), number(&loss["last"]))
        };
        lines.extend((!loss.is_null()).then(change));
    }
    format!("{}\n{}", lines.join("\n"), written_file(result))
}
