//! The tree-walking interpreter.

mod calls;
mod variables;

use std::{mem, rc::Rc};

use self::{calls::FUNCTIONS, variables::Variables};
use crate::{
    Budget, Collection, Result, Template, Text, Value,
    ast::{Block, Expression, Loop, Name, Operation, Statement, Target},
    fail, filters,
    operators::{binary_op, compare},
    predicates,
    text::TextBuilder,
    value::{ITEM_COST, Items},
};

/// The limit on nested blocks and expressions, counted across all running macros.
const MAX_DEPTH: u32 = 400;

struct Scope {
    variables: Variables,
    /// The index of the enclosing scope, where a look-up continues.
    parent: Option<usize>,
}

#[derive(PartialEq)]
enum ControlFlow {
    Next,
    Break,
    Continue,
}

struct Renderer<'a> {
    template: &'a Template,
    budget: &'a Budget,
    unix_ms: f64,
    out: TextBuilder<'a>,
    scopes: Vec<Scope>,
    namespaces: Vec<Variables>,
    depth: u32,
    line: u32,
}

/// Renders `template` with `context` as its global variables. `unix_ms` is the time for `strftime_now`.
pub fn render(template: &Template, context: &[(&str, Value)], unix_ms: f64, budget: &Budget) -> Result<Text> {
    let functions = FUNCTIONS.map(|name| (name, Value::Function(name)));
    let globals = context
        .iter()
        .chain(&functions)
        .map(|(name, value)| (Rc::new(Text::new(name, false)), value.clone()));
    let scopes = vec![Scope { variables: Variables(globals.collect()), parent: None }];
    let out = TextBuilder::new(budget);
    let mut renderer =
        Renderer { template, budget, unix_ms, out, scopes, namespaces: Vec::new(), depth: 0, line: 1 };
    renderer.run(&template.body).map_err(|cause| cause.at_line(renderer.line))?;
    Ok(renderer.out.text)
}

/// An error ends the rendering, so error paths do not restore scopes or the depth.
impl Renderer<'_> {
    fn descend(&mut self) -> Result<()> {
        self.depth += 1;
        if self.depth > MAX_DEPTH { fail(&["its recursion is too deep"]) } else { self.budget.step() }
    }

    fn open_scope(&mut self) {
        self.scopes.push(Scope { variables: Variables::default(), parent: Some(self.scopes.len() - 1) });
    }

    fn look_up(&self, name: &str) -> Result<Value> {
        let mut next = self.scopes.last();
        while let Some(scope) = next {
            if let Some(value) = scope.variables.get(name, self.budget)? {
                return Ok(value);
            }
            next = scope.parent.map(|parent| &self.scopes[parent]);
        }
        Ok(Value::Undefined)
    }

    fn define(&mut self, name: &Name, value: Value) -> Result<()> {
        let top = self.scopes.len() - 1;
        self.scopes[top].variables.set(name, value, self.budget)
    }

    fn assign(&mut self, target: &Target, value: Value) -> Result<()> {
        match target {
            Target::Variable(name) => self.define(name, value),
            Target::Attribute(owner, name) => match self.look_up(owner)? {
                Value::Namespace(index) => self.set_attribute(index, name, value),
                other => Err(other.type_error("a namespace")),
            },
            Target::Tuple(targets) => {
                let values = value.iterate(self.budget)?;
                if values.len() != targets.len() {
                    return fail(&["there are too many or too few values to unpack"]);
                }
                targets
                    .iter()
                    .zip(values.iter())
                    .try_for_each(|(target, value)| self.assign(target, value.clone()))
            }
        }
    }

    fn set_attribute(&mut self, namespace: usize, name: &Name, value: Value) -> Result<()> {
        if name.starts_with('_') {
            return fail(&["a namespace cannot have the attribute ", name]);
        }
        self.budget.spend(2, ITEM_COST)?;
        self.namespaces[namespace].set(name, value, self.budget)
    }

    fn run(&mut self, block: &Block) -> Result<ControlFlow> {
        self.descend()?;
        let mut flow = ControlFlow::Next;
        for (statement, line) in block {
            self.line = *line;
            flow = self.execute(statement)?;
            if flow != ControlFlow::Next {
                break;
            }
        }
        self.depth -= 1;
        Ok(flow)
    }

    /// Runs a block in the scope that the caller has just opened, and closes that scope.
    fn run_and_close(&mut self, block: &Block) -> Result<ControlFlow> {
        let flow = self.run(block)?;
        self.scopes.pop();
        Ok(flow)
    }

    /// Like `run_and_close`, but returns the block's output and does not print it.
    fn capture(&mut self, block: &Block) -> Result<Value> {
        let outer = mem::replace(&mut self.out, TextBuilder::new(self.budget));
        let line = self.line;
        self.run_and_close(block)?;
        self.line = line;
        mem::replace(&mut self.out, outer).finish()
    }

    fn execute(&mut self, statement: &Statement) -> Result<ControlFlow> {
        match statement {
            Statement::Print(value) => self.evaluate(value).and_then(|value| self.out.print(&value))?,
            Statement::Set(target, value) => {
                self.evaluate(value).and_then(|value| self.assign(target, value))?
            }
            Statement::If(branches) => {
                for (condition, block) in branches {
                    if self.evaluate(condition)?.is_truthy() {
                        return self.run(block);
                    }
                }
            }
            Statement::For(for_loop) => return self.run_for(for_loop),
            Statement::With(variables, block) => {
                let values = self.evaluate_all(&mut variables.iter().map(|(_, value)| value))?;
                self.open_scope();
                variables
                    .iter()
                    .zip(values)
                    .try_for_each(|((target, _), value)| self.assign(target, value))?;
                return self.run_and_close(block);
            }
            Statement::Break => return Ok(ControlFlow::Break),
            Statement::Continue => return Ok(ControlFlow::Continue),
        }
        Ok(ControlFlow::Next)
    }

    /// Opens a scope with `item` bound to `target`. If the condition then fails, closes it and returns false.
    fn enter_iteration(
        &mut self,
        item: &Value,
        target: &Target,
        condition: Option<&Expression>,
    ) -> Result<bool> {
        self.open_scope();
        self.assign(target, item.clone())?;
        let passes =
            condition.map_or(Ok(Value::Bool(true)), |condition| self.evaluate(condition))?.is_truthy();
        self.scopes.pop_if(|_| !passes);
        Ok(passes)
    }

    fn run_for(
        &mut self,
        Loop { target, items, condition, uses_loop_variable, body, else_branch }: &Loop,
    ) -> Result<ControlFlow> {
        let mut items = self.evaluate(items)?.iterate(self.budget)?;
        let mut condition = condition.as_ref();
        if *uses_loop_variable && condition.is_some() {
            let mut passed = Vec::new();
            for item in items.iter() {
                if self.enter_iteration(item, target, condition)? {
                    self.scopes.pop();
                    passed.push(item.clone());
                }
            }
            items = Items::new(passed, self.budget)?;
            condition = None;
        }
        let name = Rc::new(Text::new("loop", false));
        let mut has_finished_iteration = false;
        for (index, item) in items.iter().enumerate() {
            if self.enter_iteration(item, target, condition)? {
                if *uses_loop_variable {
                    self.define(&name, Value::Loop(items.clone(), index))?;
                }
                // In Jinja, `else` runs unless some iteration reached the end of the body.
                match self.run_and_close(body)? {
                    ControlFlow::Next => has_finished_iteration = true,
                    ControlFlow::Continue => {}
                    ControlFlow::Break => break,
                }
            }
        }
        if has_finished_iteration {
            return Ok(ControlFlow::Next);
        }
        self.open_scope();
        self.run_and_close(else_branch)
    }

    fn evaluate_all(&mut self, expressions: &mut dyn Iterator<Item = &Expression>) -> Result<Vec<Value>> {
        expressions.map(|expression| self.evaluate(expression)).collect()
    }

    fn evaluate(&mut self, expression: &Expression) -> Result<Value> {
        self.descend()?;
        let value = match expression {
            Expression::Constant(value) => value.clone(),
            Expression::Variable(name) => self.look_up(name)?,
            Expression::Items(kind, items) => match (kind, self.evaluate_all(&mut items.iter())?) {
                (Collection::Dict, entries) => Value::dict(&entries, self.budget)?,
                (_, values) => Value::items(*kind, values, self.budget)?,
            },
            Expression::Macro(index) => Value::Macro { index: *index, scope: self.scopes.len() - 1 },
            Expression::Captured(block) => {
                self.open_scope();
                self.capture(block)?
            }
            Expression::Conditional(parts) => {
                let chosen = if self.evaluate(&parts[0])?.is_truthy() { 1 } else { 2 };
                self.evaluate(&parts[chosen])?
            }
            Expression::Chain(first, operations) => {
                let first = self.evaluate(first)?;
                operations.iter().try_fold(first, |value, operation| self.apply(value, operation))?
            }
            Expression::Comparison(first, others) => Value::Bool(self.evaluate_comparison(first, others)?),
        };
        self.depth -= 1;
        Ok(value)
    }

    fn evaluate_comparison(&mut self, first: &Expression, others: &[(&str, Expression)]) -> Result<bool> {
        let mut left = self.evaluate(first)?;
        for (operator, right) in others {
            let right = self.evaluate(right)?;
            if !compare(&left, operator, &right, self.budget)? {
                return Ok(false);
            }
            left = right;
        }
        Ok(true)
    }

    fn apply(&mut self, value: Value, operation: &Operation) -> Result<Value> {
        let budget = self.budget;
        budget.step()?;
        match operation {
            Operation::Operator(operator @ ("and" | "or"), right) => {
                if value.is_truthy() == (*operator == "or") { Ok(value) } else { self.evaluate(right) }
            }
            Operation::Operator(operator, right) => {
                binary_op(&value, operator, &self.evaluate(right)?, budget)
            }
            Operation::Not => Ok(Value::Bool(!value.is_truthy())),
            Operation::Sign(factor) if value.as_float().is_some() => {
                binary_op(&value, "*", &Value::Int(*factor), budget)
            }
            Operation::Sign(_) => Err(value.type_error("a number")),
            Operation::Attribute(name) => self.get(&value, &Value::Text(name.clone()), true),
            Operation::Item(key) => self.evaluate(key).and_then(|key| self.get(&value, &key, false)),
            Operation::Slice(bounds) => {
                let bounds =
                    [self.evaluate(&bounds[0])?, self.evaluate(&bounds[1])?, self.evaluate(&bounds[2])?];
                value.slice(&bounds, budget)
            }
            Operation::Call(call) => self.arguments(call).and_then(|arguments| self.call(&value, arguments)),
            Operation::Filter(name, call) => filters::apply(&value, name, &self.arguments(call)?, budget),
            Operation::Test(name, call) => {
                predicates::check(&value, name, &self.arguments(call)?.positional, budget).map(Value::Bool)
            }
        }
    }

    fn get(&self, value: &Value, key: &Value, prefers_attribute: bool) -> Result<Value> {
        let (Value::Namespace(index), Value::Text(name)) = (value, key) else {
            return value.get(key, prefers_attribute, self.budget);
        };
        let variables = &self.namespaces[*index];
        self.budget.spend(variables.0.len(), name.len() / 16)?;
        Ok(variables.get(name, self.budget)?.unwrap_or(Value::Undefined))
    }
}
