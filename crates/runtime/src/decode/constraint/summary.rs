//! Summarises a JSON Schema for the prompt, in a form like a TypeScript type. A mask only fixes the shape of an
//! answer, and this tells the model what each part is for, in far fewer tokens than the schema itself.
//!
//! ```text
//! {
//!   "name": string, // The person's full name
//!   "tags"?: ["new" | "old", ...], // maxItems: 2
//! }
//! ```

use serde_json::Value;

/// Whether to keep the comments, and how many levels of objects to spell out. The most detailed is first.
const DETAIL: [(bool, usize); 4] = [(true, 8), (false, 8), (false, 2), (false, 1)];

const NOTED_KEYWORDS: [&str; 13] = [
    "format",
    "pattern",
    "minimum",
    "exclusiveMinimum",
    "maximum",
    "exclusiveMaximum",
    "multipleOf",
    "minLength",
    "maxLength",
    "minItems",
    "maxItems",
    "uniqueItems",
    "default",
];

/// A longer value tells a small model nothing.
const MAX_NOTED_BYTES: usize = 40;
/// zod bounds every integer by about this.
const HUGE: f64 = 9e15;

/// No tokenizer averages more on such text, so a longer summary is abandoned without being counted.
const MAX_BYTES_PER_TOKEN: usize = 8;
const MAX_NESTED_REFERENCES: usize = 8;

struct Summary<'a> {
    root: &'a Value,
    has_comments: bool,
    levels: usize,
    /// The references that are being spelt out. One that recurs is written as its name.
    references: Vec<&'a str>,
    bytes_left: usize,
}

/// The most detailed instruction that has at most `max_tokens`, if any has.
pub fn instruction(
    schema: &Value,
    max_tokens: usize,
    count_tokens: impl Fn(&str) -> usize,
) -> Option<String> {
    DETAIL.into_iter().find_map(|(has_comments, levels)| {
        let bytes_left = max_tokens * MAX_BYTES_PER_TOKEN;
        let mut summary = Summary { root: schema, has_comments, levels, references: vec!["#"], bytes_left };
        let text = match &summary.line(schema, 0, "")?[..] {
            "any" | "object" => "\n\nAnswer in JSON.".into(),
            form => format!("\n\nAnswer in JSON of this form:\n{form}"),
        };
        (count_tokens(&text) <= max_tokens).then_some(text)
    })
}

fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// Each method returns `None` once the summary is too long.
impl<'a> Summary<'a> {
    fn counted(&mut self, text: String) -> Option<String> {
        self.bytes_left = self.bytes_left.checked_sub(text.len())?;
        Some(text)
    }

    /// A type, `end`, and a comment.
    fn line(&mut self, schema: &'a Value, level: usize, end: &str) -> Option<String> {
        let mut notes = Vec::new();
        let form = self.form(schema, level, &mut notes)?;
        Some(format!("{form}{end}{}{}", if notes.is_empty() { "" } else { " // " }, notes.join("; ")))
    }

    fn add_notes(&mut self, schema: &Value, notes: &mut Vec<String>) -> Option<()> {
        let description =
            schema["description"].as_str().map(|text| text.split_whitespace().collect::<Vec<_>>().join(" "));
        let noted = NOTED_KEYWORDS.into_iter().filter_map(|keyword| {
            let value = &schema[keyword];
            let text = value.as_str().map_or_else(|| value.to_string(), String::from);
            let is_useful = !value.is_null()
                && text.len() <= MAX_NOTED_BYTES
                && value.as_f64().is_none_or(|it| it.abs() < HUGE);
            is_useful.then(|| format!("{keyword}: {}", text.replace('\n', "\\n")))
        });
        for note in description.into_iter().chain(noted) {
            if !note.is_empty() && !notes.contains(&note) {
                notes.push(self.counted(note)?);
            }
        }
        Some(())
    }

    fn forms(&mut self, schemas: &'a [Value], level: usize, notes: &mut Vec<String>) -> Option<Vec<String>> {
        schemas.iter().map(|schema| self.form(schema, level, notes)).collect()
    }

    fn form(&mut self, schema: &'a Value, level: usize, notes: &mut Vec<String>) -> Option<String> {
        self.bytes_left = self.bytes_left.checked_sub(1)?;
        if self.has_comments {
            self.add_notes(schema, notes)?;
        }
        if let Some(values) = schema.get("const").map(std::slice::from_ref).or(schema.get("enum").map(list)) {
            return self.counted(values.iter().map(Value::to_string).collect::<Vec<_>>().join(" | "));
        }
        let mut parts = vec![self.own_form(schema, level, notes)?];
        if let Some(reference) = schema["$ref"].as_str() {
            parts.push(self.referenced(reference, level, notes)?);
        }
        parts.extend(self.forms(list(&schema["allOf"]), level, notes)?);
        for keyword in ["anyOf", "oneOf"] {
            let choices = self.forms(list(&schema[keyword]), level, notes)?;
            parts.extend(choices.iter().all(|choice| choice != "any").then(|| choices.join(" | ")));
        }
        parts.retain(|part| !part.is_empty() && part != "any");
        parts.dedup();
        Some(if parts.is_empty() { "any".into() } else { parts.join(" & ") })
    }

    fn referenced(&mut self, reference: &'a str, level: usize, notes: &mut Vec<String>) -> Option<String> {
        let is_new = !self.references.contains(&reference) && self.references.len() < MAX_NESTED_REFERENCES;
        let target = reference.strip_prefix('#').and_then(|pointer| self.root.pointer(pointer));
        let Some(target) = target.filter(|_| is_new) else {
            return self.counted(reference.rsplit_once('/').map_or("object", |(_, name)| name).into());
        };
        self.references.push(reference);
        let form = self.form(target, level, notes);
        self.references.pop();
        form
    }

    /// The form of `type`, with its items or properties.
    fn own_form(&mut self, schema: &'a Value, level: usize, notes: &mut Vec<String>) -> Option<String> {
        let names = schema["type"].as_array().map_or(std::slice::from_ref(&schema["type"]), Vec::as_slice);
        let mut forms = Vec::new();
        for name in names {
            forms.push(match name.as_str() {
                Some("object") => self.object(schema, level)?,
                None if schema["properties"].is_object() => self.object(schema, level)?,
                Some("array") => self.array(schema, level, notes)?,
                name => self.counted(name.unwrap_or_default().into())?,
            });
        }
        Some(forms.join(" | "))
    }

    fn array(&mut self, schema: &'a Value, level: usize, notes: &mut Vec<String>) -> Option<String> {
        let mut items =
            self.forms(list(schema.get("prefixItems").unwrap_or(&schema["items"])), level, notes)?;
        if items.is_empty() || schema["items"].is_object() {
            items.extend([self.form(&schema["items"], level, notes)?, "...".into()]);
        }
        Some(format!("[{}]", items.join(", ")))
    }

    fn object(&mut self, schema: &'a Value, level: usize) -> Option<String> {
        if level == self.levels {
            return Some("object".into());
        }
        let mut members = Vec::new();
        for (name, property) in schema["properties"].as_object().into_iter().flatten() {
            let mark = if list(&schema["required"]).iter().any(|other| other == name) { "" } else { "?" };
            members.push((self.counted(format!("{}{mark}", Value::from(&name[..])))?, property));
        }
        for (pattern, property) in schema["patternProperties"].as_object().into_iter().flatten() {
            members.push((self.counted(format!("[key: /{pattern}/]"))?, property));
        }
        if let others @ Value::Object(_) = &schema["additionalProperties"] {
            let keys = schema
                .get("propertyNames")
                .map_or(Some("string".into()), |keys| self.form(keys, level, &mut Vec::new()))?;
            members.push((format!("[key: {keys}]"), others));
        }
        let indent = "  ".repeat(level);
        let mut lines = String::new();
        for (key, property) in members {
            lines += &format!("{indent}  {key}: {}\n", self.line(property, level + 1, ",")?);
        }
        Some(if lines.is_empty() { "object".into() } else { format!("{{\n{lines}{indent}}}") })
    }
}
