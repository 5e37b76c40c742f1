//! A prompt suite: the user's own test cases in JSONL, each a prompt with checks on its answer.

use std::path::{Path, PathBuf};

use minnow_engine::{Result, bail, ensure};
use minnow_native::{
    Progress,
    files::{json_lines, read_text},
};
use minnow_runtime::{Fields, Input, Model, Request};
use serde_json::{Value, json};

use super::checks::Check;

/// So that a model which never stops does not fill its context for every case.
const DEFAULT_MAX_TOKENS: usize = 256;

struct Case {
    line: usize,
    name: Option<String>,
    group: String,
    request: Request,
    checks: Vec<Check>,
}

pub struct Suite {
    path: PathBuf,
    cases: Vec<Case>,
}

impl Case {
    fn read(value: &Value, line: usize) -> Result<Self> {
        let mut fields = Fields::new(value, "it", "field")?;
        let name = fields.raw("id").map(|id| id.as_str().map_or_else(|| id.to_string(), String::from));
        let group = fields.text("group")?.unwrap_or("all").into();
        let prompt = fields.text("prompt")?;
        let messages = fields.read("messages", "a list", Value::as_array)?;
        let mut options = json!({ "temperature": 0, "maxTokens": DEFAULT_MAX_TOKENS });
        for (key, value) in fields.read("options", "an object", Value::as_object)?.into_iter().flatten() {
            options[key] = value.clone();
        }
        let mut checks = Check::read_all(&mut fields)?;
        // A check with its name misspelt would otherwise never fail.
        fields.finish()?;
        let input = match (prompt, messages) {
            (Some(prompt), None) => json!(prompt),
            (None, Some(messages)) => json!(messages),
            _ => bail!(InvalidArgument, "it needs either a prompt, or a list of messages"),
        };
        let mut request = Request::from_json(&input, &options, 0)?;
        // A held-out training chat ends in its expected answer.
        if let Input::Messages(messages) = &mut request.input
            && messages.len() > 1
            && let Some(last) = messages.pop_if(|last| last.role == "assistant")
            && checks.is_empty()
        {
            checks.push(Check::exact(&last.content));
        }
        ensure!(
            !checks.is_empty(),
            InvalidArgument,
            "it has no check; add exact, contains, regex, number or schema"
        );
        Ok(Self { line, name, group, request, checks })
    }
}

fn tally<'a>(cases: impl Iterator<Item = &'a Value>) -> Value {
    let (passed, total) =
        cases.fold((0, 0), |(passed, total), case| (passed + u32::from(case["passed"] == true), total + 1));
    json!({ "passed": passed, "total": total, "passRate": f64::from(passed) / f64::from(total) })
}

impl Suite {
    pub fn read(path: &Path) -> Result<Self> {
        let cases = json_lines(path, &read_text(path)?, Case::read)?;
        ensure!(!cases.is_empty(), InvalidArgument, "{} has no cases", path.display());
        Ok(Self { path: path.into(), cases })
    }

    /// A model that has an adapter uses it for every case.
    pub fn run(&self, model: &mut Model, progress: Progress) -> Result<Value> {
        let mut results = Vec::new();
        let adapter = model.loaded.adapters.first().cloned();
        for (done, case) in (0..).zip(&self.cases) {
            progress("Answering", done, self.cases.len() as u64);
            let request =
                Request { adapter: adapter.clone().or(case.request.adapter.clone()), ..case.request.clone() };
            let reply = model.generate(0, request, |_| Ok(()));
            let reply = reply
                .map_err(|error| error.within(&format!("{}, line {}", self.path.display(), case.line)))?;
            let failures: Vec<_> =
                case.checks.iter().filter_map(|check| check.failure(&reply.text)).collect();
            results.push(json!({
                "line": case.line,
                "id": case.name,
                "group": case.group,
                "passed": failures.is_empty(),
                "answer": reply.text,
                "failures": failures,
            }));
        }
        let mut summary = tally(results.iter());
        let mut groups = json!({});
        for Case { group, .. } in &self.cases {
            if groups[group].is_null() {
                groups[group] = tally(results.iter().filter(|case| case["group"] == **group));
            }
        }
        summary["groups"] = groups;
        summary["cases"] = results.into();
        Ok(summary)
    }
}
