//! The checks that a suite makes on an answer: exact match, substring, regex, number and JSON Schema.

use std::sync::LazyLock;

use boon::{Compiler, SchemaIndex, Schemas, SchemeUrlLoader};
use minnow_engine::{Result, ensure, error};
use minnow_runtime::Fields;
use regex::Regex;
use serde_json::Value;

pub enum Check {
    Exact(String),
    Contains(String),
    Regex(Regex),
    Number { wanted: f64, tolerance: f64 },
    Schema(Box<Schemas>, SchemaIndex),
}

/// Commas may group thousands. A dash is a minus only where no word or number comes just before it.
fn last_number(text: &str) -> Option<f64> {
    static NUMBER: LazyLock<Option<Regex>> = LazyLock::new(|| {
        Regex::new(r"(?:\B[-−])?(?:(?:[0-9]{1,3}(?:,[0-9]{3})+\b|[0-9]+)(?:\.[0-9]+)?|\B\.[0-9]+)(?:[eE][-+]?[0-9]+)?").ok()
    });
    NUMBER.as_ref()?.find_iter(text).last()?.as_str().replace(',', "").replace('−', "-").parse().ok()
}

/// A validator's message is a tree, with the causes on its later lines.
fn one_line(message: String) -> String {
    message.lines().map(|line| line.trim_start_matches([' ', '-'])).collect::<Vec<_>>().join("; ")
}

impl Check {
    pub fn exact(text: &str) -> Self {
        Self::Exact(text.trim().into())
    }

    pub fn read_all(fields: &mut Fields) -> Result<Vec<Self>> {
        let mut checks = Vec::from_iter(fields.text("exact")?.map(Self::exact));
        let parts = |value: &Value| {
            let items = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
            let part =
                |item: &Value| Some(Self::Contains(item.as_str().filter(|text| !text.is_empty())?.into()));
            items.iter().map(part).collect::<Option<Vec<_>>>()
        };
        checks.extend(fields.read("contains", "some text, or a list of texts", parts)?.unwrap_or_default());
        if let Some(pattern) = fields.text("regex")? {
            let regex =
                Regex::new(pattern).map_err(|cause| error!(InvalidArgument, "its regex is wrong: {cause}"));
            checks.push(Self::Regex(regex?));
        }
        let wanted = fields.read("number", "a number", Value::as_f64)?;
        let tolerance =
            fields.read("tolerance", "a number, 0 or more", |value| value.as_f64().filter(|x| *x >= 0.0))?;
        ensure!(
            wanted.is_some() || tolerance.is_none(),
            InvalidArgument,
            "it has a tolerance, and no number"
        );
        checks.extend(wanted.map(|wanted| Self::Number { wanted, tolerance: tolerance.unwrap_or(0.0) }));
        checks.extend(fields.raw("schema").map(Self::schema).transpose()?);
        Ok(checks)
    }

    fn schema(schema: &Value) -> Result<Self> {
        const NAME: &str = "urn:schema";
        let mut compiler = Compiler::new();
        let mut schemas = Box::new(Schemas::new());
        // With no schemes, a `$ref` cannot read a file.
        compiler.use_loader(Box::new(SchemeUrlLoader::new()));
        compiler.enable_format_assertions();
        let wrong =
            |cause| error!(InvalidArgument, "its schema is wrong: {}", one_line(format!("{cause:#}")));
        compiler.add_resource(NAME, schema.clone()).map_err(wrong)?;
        let index = compiler.compile(NAME, &mut schemas).map_err(wrong)?;
        Ok(Self::Schema(schemas, index))
    }

    /// Why an answer fails, if it does. Space around the answer never counts.
    pub fn failure(&self, answer: &str) -> Option<String> {
        let answer = answer.trim();
        match self {
            Self::Exact(text) => (answer != text).then(|| format!("it is not {text:?}")),
            Self::Contains(text) => (!answer.contains(text)).then(|| format!("it lacks {text:?}")),
            Self::Regex(regex) => (!regex.is_match(answer)).then(|| format!("it does not match /{regex}/")),
            Self::Number { wanted, tolerance } => match last_number(answer) {
                // The slack is for decimals that a float cannot hold.
                Some(found) if (found - wanted).abs() <= tolerance * (1.0 + 1e-9) => None,
                Some(found) => Some(format!("its last number is {found}, and not {wanted}")),
                None => Some("it has no number".into()),
            },
            Self::Schema(schemas, index) => match serde_json::from_str(answer) {
                Ok(value) => schemas.validate(&value, *index).err().map(|cause| {
                    let causes = cause.causes.iter().map(|cause| one_line(cause.to_string()));
                    format!("it does not fit the schema: {}", causes.collect::<Vec<_>>().join("; "))
                }),
                Err(cause) => Some(format!("it is not JSON: {cause}")),
            },
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn passes(checks: Value, answer: &str) -> bool {
        let checks = Check::read_all(&mut Fields::new(&checks, "it", "field").unwrap()).unwrap();
        checks.iter().all(|check| check.failure(answer).is_none())
    }

    #[test]
    fn each_check_passes_and_fails() {
        let person =
            json!({ "schema": { "properties": { "age": { "type": "integer" } }, "required": ["age"] } });
        for (checks, good, bad) in [
            (json!({ "exact": "東京" }), " 東京\n", "東京。"),
            (json!({ "contains": ["b", "c"] }), "abc", "abC"),
            (json!({ "regex": "(?i)^yes$" }), "Yes\n", "yes, no"),
            (json!({ "number": 1.1, "tolerance": 0.1 }), "about 1.0", "1.1 or 1.21"),
            (person.clone(), r#"{"age": 3}"#, r#"{"age": 3.5}"#),
            (person, r#"{"age": 3}"#, r#"Here: {"age": 3}"#),
        ] {
            assert!(passes(checks.clone(), good) && !passes(checks, bad), "{good} {bad}");
        }
    }

    #[test]
    fn numbers_are_read_as_people_write_them() {
        for (text, number) in [
            ("It is 1,234.5.", Some(1234.5)),
            ("3 - 5 = −2", Some(-2.0)),
            ("pages 10-12", Some(12.0)),
            ("1,2,3", Some(3.0)),
            ("1,2345", Some(2345.0)),
            ("about .5", Some(0.5)),
            ("答えは42です", Some(42.0)),
            ("6.02e23 atoms", Some(6.02e23)),
            ("none", None),
        ] {
            assert_eq!(last_number(text), number, "{text}");
        }
    }
}
