//! Calls of macros, methods and global functions.

use super::{Renderer, Scope, Variables};
use crate::{
    Budget, Collection, Result, Value, access::range_iter, arguments::Arguments, ast::Call, date, fail,
    methods,
};

/// As in Jinja's sandbox.
const MAX_RANGE: usize = 100_000;
pub const FUNCTIONS: [&str; 5] = ["dict", "namespace", "raise_exception", "range", "strftime_now"];

impl Renderer<'_> {
    pub(super) fn arguments(&mut self, call: &Call) -> Result<Arguments> {
        let mut arguments = Arguments::default();
        for (name, value) in call {
            match (name, self.evaluate(value)?) {
                (Some(name), value) => arguments.named.push((name.clone(), value)),
                (None, value) => arguments.positional.push(value),
            }
        }
        Ok(arguments)
    }

    pub(super) fn call(&mut self, callee: &Value, arguments: Arguments) -> Result<Value> {
        match callee {
            Value::Macro { index, scope } => self.call_macro(*index, *scope, arguments),
            Value::Method(method) => methods::call(&method.0, method.1, &arguments, self.budget),
            Value::Function(name) => self.call_function(name, &arguments),
            _ => Err(callee.type_error("a function")),
        }
    }

    fn call_macro(&mut self, index: usize, scope: usize, mut arguments: Arguments) -> Result<Value> {
        let definition = &self.template.macros[index];
        // A macro that was kept in a namespace may have outlived its scope.
        let parent = Some(if scope < self.scopes.len() { scope } else { 0 });
        let caller = arguments.named.pop_if(|(name, _)| name[..] == *"caller");
        self.scopes.push(Scope { variables: Variables(Vec::from_iter(caller)), parent });
        let names: Vec<&str> = definition.parameters.iter().map(|(name, _)| &name[..]).collect();
        let mut bound = vec![None; names.len()];
        self.budget.spend(names.len(), arguments.named.len())?;
        arguments.bind_into(&names, &mut bound)?;
        for ((name, default), value) in definition.parameters.iter().zip(bound) {
            let value = match (value, default) {
                (None, Some(default)) => self.evaluate(default)?,
                _ => value.cloned().unwrap_or(Value::Undefined),
            };
            self.define(name, value)?;
        }
        self.capture(&definition.body)
    }

    fn call_function(&mut self, name: &str, arguments: &Arguments) -> Result<Value> {
        let budget = self.budget;
        match (name, &arguments.positional[..]) {
            ("raise_exception", [message]) => fail(&[&message.to_text(budget)?]),
            ("strftime_now", [format]) => date::format(format.string()?, self.unix_ms, budget),
            ("range", [stop]) => range(0, stop.int()?, 1, budget),
            ("range", [start, stop]) => range(start.int()?, stop.int()?, 1, budget),
            ("range", [start, stop, step]) => range(start.int()?, stop.int()?, step.int()?, budget),
            ("dict", [] | [_]) => dict(arguments, budget),
            ("namespace", [] | [_]) => {
                let index = self.namespaces.len();
                self.namespaces.push(Variables::default());
                if let Value::Items(_, entries) = dict(arguments, budget)? {
                    for [name, value] in entries.pairs() {
                        self.set_attribute(index, name.string()?, value.clone())?;
                    }
                }
                Ok(Value::Namespace(index))
            }
            _ => fail(&[name, " has the wrong number of arguments"]),
        }
    }
}

fn range(start: i64, stop: i64, step: i64, budget: &Budget) -> Result<Value> {
    let values: Vec<_> = range_iter(start, stop, step).take(MAX_RANGE + 1).map(Value::Int).collect();
    if step == 0 || values.len() > MAX_RANGE {
        return fail(&["a range has a step of 0, or over 100,000 items"]);
    }
    Value::items(Collection::List, values, budget)
}

/// Python's `dict(…)`: from a dict or a list of pairs, and keyword arguments.
fn dict(arguments: &Arguments, budget: &Budget) -> Result<Value> {
    let mut entries = Vec::new();
    match arguments.positional.first() {
        None => {}
        Some(Value::Items(Collection::Dict, items)) => entries.extend_from_slice(items),
        Some(pairs) => {
            for pair in pairs.iterate(budget)?.iter() {
                let items = Some(pair.iterate(budget)?).filter(|items| items.len() == 2);
                entries.extend_from_slice(&items.ok_or_else(|| pair.type_error("a pair"))?);
            }
        }
    }
    entries.extend(arguments.entries());
    Value::dict(&entries, budget)
}
