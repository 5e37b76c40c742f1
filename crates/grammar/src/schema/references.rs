//! Resolves `$ref` within one document, by JSON Pointer, `$id` or anchor. Nothing is ever fetched.

use std::{collections::HashMap, rc::Rc};

use serde_json::Value;

pub const REFERENCE_KEYWORDS: [&str; 3] = ["$ref", "$dynamicRef", "$recursiveRef"];

/// Keywords whose values are data, and keywords whose values map names to subschemas.
const DATA_KEYWORDS: [&str; 4] = ["const", "enum", "default", "examples"];
const MAP_KEYWORDS: [&str; 6] =
    ["properties", "patternProperties", "dependentSchemas", "dependencies", "$defs", "definitions"];

/// A longer `$id` is ignored. Each one below it would hold a copy.
const MAX_URI_BYTES: usize = 2048;

pub struct References<'a> {
    root: &'a Value,
    /// `$id`, or before draft 6 `id`.
    id_keyword: &'static str,
    /// By absolute URI, which for an anchor has a fragment.
    targets: HashMap<String, &'a Value>,
    /// The base URI of each subschema that has a reference.
    bases: HashMap<*const Value, Rc<str>>,
    /// How many subschemas have each `$dynamicAnchor`. A `$recursiveAnchor` has the empty name.
    dynamic_anchors: HashMap<&'a str, usize>,
}

/// Resolves a URI reference with no fragment, as RFC 3986 does.
fn join(base: &str, reference: &str) -> String {
    if reference.split('/').next().is_some_and(|first| first.contains(':')) {
        return reference.into();
    }
    if reference.is_empty() {
        return base.into();
    }
    // With a host, the first three are the scheme, nothing, and the host.
    let mut segments: Vec<_> = base.split('/').collect();
    let fixed = if base.contains("://") { 3 } else { 0 };
    let path = reference.trim_start_matches('/');
    segments.truncate(match reference.len() - path.len() {
        0 => (segments.len() - 1).max(fixed),
        1 => fixed,
        _ => 2,
    });
    for segment in path.split('/') {
        match segment {
            "." => {}
            ".." => segments.truncate(segments.len().saturating_sub(1).max(fixed)),
            _ => segments.push(segment),
        }
    }
    segments.join("/")
}

fn percent_decoded(text: &str) -> String {
    let mut pieces = text.split('%');
    let mut bytes = Vec::from(pieces.next().unwrap_or_default());
    for piece in pieces {
        let escape = piece.get(..2).and_then(|digits| u8::from_str_radix(digits, 16).ok());
        bytes.push(escape.unwrap_or(b'%'));
        bytes.extend(piece[if escape.is_some() { 2 } else { 0 }..].bytes());
    }
    String::from_utf8_lossy(&bytes).into()
}

fn split_fragment(uri: &str) -> (&str, &str) {
    uri.split_once('#').unwrap_or((uri, ""))
}

impl<'a> References<'a> {
    pub fn new(root: &'a Value) -> Self {
        let is_old = root["$schema"].as_str().map_or(root["id"].is_string(), |uri| uri.contains("draft-04"));
        let mut references = Self {
            root,
            id_keyword: if is_old { "id" } else { "$id" },
            targets: HashMap::from([(String::new(), root)]),
            bases: HashMap::new(),
            dynamic_anchors: HashMap::new(),
        };
        references.index(root, "".into());
        references
    }

    fn index(&mut self, schema: &'a Value, mut base: Rc<str>) {
        schema.as_array().into_iter().flatten().for_each(|item| self.index(item, base.clone()));
        let Some(fields) = schema.as_object() else { return };
        let (uri, id_anchor) = split_fragment(schema[self.id_keyword].as_str().unwrap_or_default());
        if !uri.is_empty() && base.len() + uri.len() <= MAX_URI_BYTES {
            base = join(&base, uri).into();
            self.targets.entry(base.to_string()).or_insert(schema);
        }
        let dynamic_anchor = schema["$dynamicAnchor"].as_str();
        for anchor in [Some(id_anchor), schema["$anchor"].as_str(), dynamic_anchor].into_iter().flatten() {
            if !anchor.is_empty() {
                self.targets.entry(format!("{base}#{anchor}")).or_insert(schema);
            }
        }
        if let Some(anchor) = dynamic_anchor.or((schema["$recursiveAnchor"] == true).then_some("")) {
            *self.dynamic_anchors.entry(anchor).or_default() += 1;
        }
        if REFERENCE_KEYWORDS.iter().any(|&keyword| fields.contains_key(keyword)) {
            self.bases.insert(schema, base.clone());
        }
        for (keyword, value) in fields.iter().filter(|(keyword, _)| !DATA_KEYWORDS.contains(&&keyword[..])) {
            match value.as_object().filter(|_| MAP_KEYWORDS.contains(&&keyword[..])) {
                Some(named) => named.values().for_each(|inner| self.index(inner, base.clone())),
                None => self.index(value, base.clone()),
            }
        }
    }

    /// Whether a dynamic reference's target depends on how validation reached it.
    pub fn is_ambiguous(&self, reference: &str) -> bool {
        self.dynamic_anchors.get(split_fragment(reference).1).is_some_and(|&count| count > 1)
    }

    /// The target of a reference that the subschema `from` makes.
    pub fn resolve(&self, from: &Value, reference: &str) -> Option<&'a Value> {
        let (relative, fragment) = split_fragment(reference);
        let uri = join(self.bases.get(&std::ptr::from_ref(from)).map_or("", |base| base), relative);
        let fragment = percent_decoded(fragment);
        if !fragment.is_empty() && !fragment.starts_with('/') {
            return self.targets.get(&format!("{uri}#{fragment}")).copied();
        }
        let resource = self.targets.get(&uri)?;
        // Many schemas use `$id` as a mere label, and mean their pointers from the root.
        let from_root = || self.root.pointer(&fragment).filter(|_| relative.is_empty());
        resource.pointer(&fragment).or_else(from_root).or((fragment == "/").then_some(resource))
    }
}
