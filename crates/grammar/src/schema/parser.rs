//! Reads a JSON Schema document into a [`Schema`]. Only the subschemas that the root can reach are read, and
//! unknown keywords are annotations.

use std::{collections::HashMap, sync::Arc};

use minnow_engine::{Error, Result, ensure, error};
use serde_json::Value;

use super::{
    Bound, Counts, Items, Keyword, NEVER, Node, NodeId, Properties, Schema, formats, pointer_step,
    references::{REFERENCE_KEYWORDS, References},
    types::{self, Types},
    values::canonical,
};
use crate::pattern::Pattern;

/// The most names in one object. Each token's cost grows with the properties that may come next.
const MAX_PROPERTIES: usize = 1000;
const MAX_PATTERN_PROPERTIES: usize = 64;

/// The most ranges of characters in all of a schema's patterns. `\p{L}` alone has about 700.
const PATTERN_FUEL: usize = 100_000;

const TYPES: [(&str, Types); 7] = [
    ("null", types::NULL),
    ("boolean", types::TRUE | types::FALSE),
    ("integer", types::INTEGER),
    ("number", types::NUMBER),
    ("string", types::STRING),
    ("array", types::ARRAY),
    ("object", types::OBJECT),
];

const SIZES: [(&str, &str, Types); 3] = [
    ("minLength", "maxLength", types::STRING),
    ("minItems", "maxItems", types::ARRAY),
    ("minProperties", "maxProperties", types::OBJECT),
];

/// A variant of [`Keyword`], as the function that makes it.
type Variant<T> = fn(T) -> Keyword;

struct Parser<'a> {
    schema: Schema,
    references: References<'a>,
    /// The node of each subschema that has been found, by its address in the document.
    found: HashMap<*const Value, NodeId>,
    unread: Vec<(NodeId, &'a Value)>,
    patterns: HashMap<String, Arc<Pattern>>,
    pattern_fuel: usize,
    /// The node that is being read, and its subschema.
    node: NodeId,
    json: &'a Value,
}

impl Schema {
    /// Also returns the node for each of the JSON Pointers in `pointers`.
    pub fn parse(document: &Value, pointers: &[&str]) -> Result<(Self, Vec<NodeId>)> {
        let never = Node { keywords: vec![("false", Keyword::Type(0))], ..Node::default() };
        let mut parser = Parser {
            schema: Self { nodes: vec![never] },
            references: References::new(document),
            found: HashMap::new(),
            unread: Vec::new(),
            patterns: HashMap::new(),
            pattern_fuel: PATTERN_FUEL,
            node: NEVER,
            json: document,
        };
        parser.find(document, None, String::new());
        let find = |&pointer: &&str| {
            let json = document.pointer(pointer).ok_or_else(|| error!(Internal, "{pointer} is missing"))?;
            Ok(parser.find(json, None, pointer.into()))
        };
        let nodes = pointers.iter().map(find).collect::<Result<_>>()?;
        while let Some((node, json)) = parser.unread.pop() {
            (parser.node, parser.json) = (node, json);
            parser.read()?;
        }
        Ok((parser.schema, nodes))
    }
}

impl<'a> Parser<'a> {
    fn error(&self, keyword: &str, problem: &str) -> Error {
        error!(Schema, "\"{keyword}\" in the schema{} {problem}", self.schema.location(self.node))
    }

    /// The node for a subschema, which is read later if it is new.
    fn find(&mut self, json: &'a Value, parent: Option<NodeId>, step: String) -> NodeId {
        *self.found.entry(json).or_insert_with(|| {
            let node = self.schema.nodes.len();
            self.schema.nodes.push(Node { keywords: Vec::new(), parent, step });
            self.unread.push((node, json));
            node
        })
    }

    /// A node that the document only implies.
    fn implied(&mut self, keywords: Vec<(&'static str, Keyword)>) -> NodeId {
        self.schema.nodes.push(Node { keywords, parent: Some(self.node), step: String::new() });
        self.schema.nodes.len() - 1
    }

    fn add(&mut self, name: &'static str, keyword: Keyword) {
        self.schema.nodes[self.node].keywords.push((name, keyword));
    }

    /// Converts a keyword's value, if the subschema has the keyword.
    fn get<T>(
        &self,
        keyword: &str,
        expected: &str,
        convert: impl Fn(&'a Value) -> Option<T>,
    ) -> Result<Option<T>> {
        let converted =
            |value| convert(value).ok_or_else(|| self.error(keyword, &format!("must be {expected}")));
        self.json.get(keyword).map(converted).transpose()
    }

    fn count(&self, keyword: &str) -> Result<Option<usize>> {
        let whole = |value: &Value| value.as_f64().filter(|count| *count >= 0.0 && count.fract() == 0.0);
        Ok(self.get(keyword, "a whole number, 0 or more", whole)?.map(|count| count as usize))
    }

    fn subschema(&mut self, keyword: &str) -> Option<NodeId> {
        self.json.get(keyword).map(|json| self.find(json, Some(self.node), pointer_step(keyword)))
    }

    fn subschema_list(&mut self, keyword: &str) -> Result<Option<Vec<NodeId>>> {
        let list = self.get(keyword, "a list of schemas", Value::as_array)?;
        let find = |(index, json)| self.find(json, Some(self.node), format!("/{keyword}/{index}"));
        Ok(list.map(|list| list.iter().enumerate().map(find).collect()))
    }

    fn entries(&self, keyword: &str, limit: usize) -> Result<Vec<(&'a String, &'a Value)>> {
        let entries: Vec<_> =
            self.get(keyword, "an object", Value::as_object)?.into_iter().flatten().collect();
        self.ensure_few(keyword, entries.len(), limit).map(|()| entries)
    }

    fn entry(&mut self, keyword: &str, name: &str, json: &'a Value) -> NodeId {
        self.find(json, Some(self.node), pointer_step(keyword) + &pointer_step(name))
    }

    fn ensure_few(&self, keyword: &str, count: usize, limit: usize) -> Result<()> {
        ensure!(
            count <= limit,
            Schema,
            "the schema{} has {count} names in {keyword}, and the limit is {limit}",
            self.schema.location(self.node)
        );
        Ok(())
    }

    fn required(&self, keyword: &str, list: &Value) -> Result<Keyword> {
        let names = list.as_array().and_then(|list| list.iter().map(|name| name.as_str()).collect());
        let names: Vec<_> = names.ok_or_else(|| self.error(keyword, "must be a list of names"))?;
        self.ensure_few(keyword, names.len(), MAX_PROPERTIES)?;
        Ok(Keyword::Required(names.into_iter().map(String::from).collect()))
    }

    fn pattern(&mut self, keyword: &str, source: &str) -> Result<Arc<Pattern>> {
        if !self.patterns.contains_key(source) {
            let pattern = Pattern::new(source, &mut self.pattern_fuel).map_err(|cause| {
                self.error(keyword, &format!("cannot be enforced, as a pattern has {cause}"))
            })?;
            self.patterns.insert(source.into(), Arc::new(pattern));
        }
        Ok(Arc::clone(&self.patterns[source]))
    }

    fn read(&mut self) -> Result<()> {
        match self.json {
            Value::Bool(true) => return Ok(()),
            Value::Bool(false) => self.add("false", Keyword::Type(0)),
            Value::Object(_) => {}
            _ => {
                let location = self.schema.location(self.node);
                return Err(error!(Schema, "the schema{location} must be an object, true or false"));
            }
        }
        self.read_types_and_values()?;
        self.read_numbers()?;
        self.read_sizes_and_strings()?;
        self.read_arrays()?;
        self.read_objects()?;
        self.read_applicators()?;
        // Properties are written in the order in which the document first gives them.
        let keys = self.json.as_object().into_iter().flat_map(|fields| fields.keys());
        self.schema.nodes[self.node]
            .keywords
            .sort_by_key(|(name, _)| keys.clone().position(|key| key == name));
        // These come last, since they depend on what the others have evaluated.
        if let Some(node) = self.subschema("unevaluatedItems") {
            self.add("unevaluatedItems", Keyword::UnevaluatedItems(node));
        }
        if let Some(node) = self.subschema("unevaluatedProperties") {
            self.add("unevaluatedProperties", Keyword::UnevaluatedProperties(node));
        }
        Ok(())
    }

    fn read_types_and_values(&mut self) -> Result<()> {
        let named = |name: &Value| TYPES.iter().find(|(known, _)| name == known).map(|&(_, types)| types);
        let union = |value: &Value| match value.as_array() {
            Some(names) => names.iter().try_fold(0, |all, name| Some(all | named(name)?)),
            None => named(value),
        };
        if let Some(types) = self.get("type", "one of JSON's types, or a list of them", union)? {
            self.add("type", Keyword::Type(types));
        }
        let only = self.json.get("const").map(|value| vec![value.clone()]);
        for (name, values) in
            [("const", only), ("enum", self.get("enum", "a list", Value::as_array)?.cloned())]
        {
            if let Some(values) = values {
                self.add(name, Keyword::Enum { canonical: values.iter().map(canonical).collect(), values });
            }
        }
        Ok(())
    }

    fn read_numbers(&mut self) -> Result<()> {
        let sides: [(_, _, Variant<Bound>); 2] = [
            ("minimum", "exclusiveMinimum", Keyword::Minimum),
            ("maximum", "exclusiveMaximum", Keyword::Maximum),
        ];
        for (inclusive, exclusive, keyword) in sides {
            // In draft 4 the second is a flag on the first.
            let flag = self.json[exclusive].as_bool();
            if let Some(limit) = self.get(inclusive, "a number", Value::as_f64)? {
                self.add(inclusive, keyword(Bound { limit, is_exclusive: flag == Some(true) }));
            }
            if flag.is_none()
                && let Some(limit) = self.get(exclusive, "a number", Value::as_f64)?
            {
                self.add(exclusive, keyword(Bound { limit, is_exclusive: true }));
            }
        }
        let positive = |value: &Value| value.as_f64().filter(|step| *step > 0.0);
        if let Some(step) = self.get("multipleOf", "a number above 0", positive)? {
            self.add("multipleOf", Keyword::MultipleOf(step));
        }
        if self.json["format"] == "int32" {
            self.add("format", Keyword::Minimum(Bound { limit: i32::MIN.into(), is_exclusive: false }));
            self.add("format", Keyword::Maximum(Bound { limit: i32::MAX.into(), is_exclusive: false }));
        }
        Ok(())
    }

    fn read_sizes_and_strings(&mut self) -> Result<()> {
        for (least, most, of) in SIZES {
            if let Some(min) = self.count(least)? {
                self.add(least, Keyword::Size(of, Counts { min, max: None }));
            }
            if let max @ Some(_) = self.count(most)? {
                self.add(most, Keyword::Size(of, Counts { min: 0, max }));
            }
        }
        let format = self.json["format"].as_str().and_then(formats::pattern_of);
        for (name, source) in
            [("pattern", self.get("pattern", "a string", Value::as_str)?), ("format", format.as_deref())]
        {
            if let Some(source) = source {
                let pattern = self.pattern(name, source)?;
                self.add(name, Keyword::Pattern(pattern));
            }
        }
        Ok(())
    }

    fn read_arrays(&mut self) -> Result<()> {
        // Before 2020, a list in `items` had the place of `prefixItems`.
        let [prefix, rest] = if self.json["items"].is_array() {
            ["items", "additionalItems"]
        } else {
            ["prefixItems", "items"]
        };
        let items =
            Items { prefix: self.subschema_list(prefix)?.unwrap_or_default(), rest: self.subschema(rest) };
        if !items.prefix.is_empty() || items.rest.is_some() {
            self.add("items", Keyword::Items(items));
        }
        if self.get("uniqueItems", "true or false", Value::as_bool)? == Some(true) {
            self.add("uniqueItems", Keyword::UniqueItems);
        }
        if let Some(node) = self.subschema("contains") {
            let counts =
                Counts { min: self.count("minContains")?.unwrap_or(1), max: self.count("maxContains")? };
            self.add("contains", Keyword::Contains(node, counts));
        }
        Ok(())
    }

    fn read_objects(&mut self) -> Result<()> {
        let mut properties =
            Properties { additional: self.subschema("additionalProperties"), ..Properties::default() };
        let named = self.entries("properties", MAX_PROPERTIES)?;
        properties.listed =
            self.json.get("properties").map(|_| named.iter().map(|&(name, _)| name.clone()).collect());
        for (name, json) in named {
            properties.named.insert(name.clone(), self.entry("properties", name, json));
        }
        for (source, json) in self.entries("patternProperties", MAX_PATTERN_PROPERTIES)? {
            let pattern = self.pattern("patternProperties", source)?;
            properties.patterned.push((pattern, self.entry("patternProperties", source, json)));
        }
        if properties.listed.is_some() || !properties.patterned.is_empty() || properties.additional.is_some()
        {
            self.add("properties", Keyword::Properties(properties));
        }
        if let Some(list) = self.json.get("required") {
            self.add("required", self.required("required", list)?);
        }
        if let Some(node) = self.subschema("propertyNames") {
            self.add("propertyNames", Keyword::PropertyNames(node));
        }
        for keyword in ["dependentRequired", "dependentSchemas", "dependencies"] {
            for (name, json) in self.entries(keyword, MAX_PROPERTIES)? {
                let is_present = [Keyword::Type(types::OBJECT), Keyword::Required(vec![name.clone()])];
                let condition = self.implied(is_present.map(|part| (keyword, part)).into());
                let then = match json.is_array() {
                    true => self.implied(vec![(keyword, self.required(keyword, json)?)]),
                    false => self.entry(keyword, name, json),
                };
                self.add(keyword, Keyword::If { condition, then: Some(then), otherwise: None });
            }
        }
        Ok(())
    }

    fn read_applicators(&mut self) -> Result<()> {
        for keyword in REFERENCE_KEYWORDS {
            let Some(reference) = self.get(keyword, "a string", Value::as_str)? else { continue };
            if keyword != "$ref" && self.references.is_ambiguous(reference) {
                return Err(
                    self.error(keyword, "cannot be enforced, as its anchor is defined more than once")
                );
            }
            let missing = || self.error(keyword, &format!("names {reference}, which is not in this schema"));
            let target = self.references.resolve(self.json, reference).ok_or_else(missing)?;
            let node = self.find(target, None, reference.trim_start_matches('#').into());
            self.add(keyword, Keyword::AllOf(vec![node]));
        }
        let lists: [(_, Variant<Vec<NodeId>>); 3] =
            [("allOf", Keyword::AllOf), ("anyOf", Keyword::AnyOf), ("oneOf", Keyword::OneOf)];
        for (name, keyword) in lists {
            if let Some(nodes) = self.subschema_list(name)? {
                self.add(name, keyword(nodes));
            }
        }
        if let Some(node) = self.subschema("not") {
            self.add("not", Keyword::Not(node));
        }
        if let Some(condition) = self.subschema("if") {
            let (then, otherwise) = (self.subschema("then"), self.subschema("else"));
            self.add("if", Keyword::If { condition, then, otherwise });
        }
        Ok(())
    }
}
