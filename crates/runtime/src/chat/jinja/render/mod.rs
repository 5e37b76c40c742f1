//! Runs a parsed template.

mod calls;
mod variables;

use std::{mem, rc::Rc};

use minnow_engine::Result;

use self::{calls::FUNCTIONS, variables::Variables};
use super::{
    Budget, Shape, Template, Text, Value, at_line, checks, fail, filters,
    operators::{calculate, compare},
    syntax::{Block, Expression, Link, Loop, Name, Statement, Target},
    text::Writer,
    value::{ITEM, Items},
};

/// Of blocks and expressions, through all the macros that are running.
const MAX_DEPTH: u32 = 400;

struct Scope {
    variables: Variables,
    /// Where the look-up goes on: an earlier scope.
    parent: Option<usize>,
}

#[derive(PartialEq)]
enum Flow {
    Next,
    Break,
    Continue,
}

struct Renderer<'a> {
    template: &'a Template,
    budget: &'a Budget,
    unix_ms: f64,
    out: Writer<'a>,
    scopes: Vec<Scope>,
    namespaces: Vec<Variables>,
    depth: u32,
    line: u32,
}

pub fn render(template: &Template, context: &[(&str, Value)], unix_ms: f64, budget: &Budget) -> Result<Text> {
    let functions = FUNCTIONS.map(|name| (name, Value::Function(name)));
    let globals = context
        .iter()
        .chain(&functions)
        .map(|(name, value)| (Rc::new(Text::new(name, false)), value.clone()));
    let scopes = vec![Scope { variables: Variables(globals.collect()), parent: None }];
    let out = Writer::new(budget);
    let mut renderer =
        Renderer { template, budget, unix_ms, out, scopes, namespaces: Vec::new(), depth: 0, line: 1 };
    renderer.run(&template.body).map_err(|cause| at_line(&cause, renderer.line))?;
    Ok(renderer.out.text)
}

/// An error ends the rendering, so nothing is put back on the way out.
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
                other => Err(other.is_not("a namespace")),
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
        self.budget.spend(2, ITEM)?;
        self.namespaces[namespace].set(name, value, self.budget)
    }

    fn run(&mut self, block: &Block) -> Result<Flow> {
        self.descend()?;
        let mut flow = Flow::Next;
        for (statement, line) in block {
            self.line = *line;
            flow = self.execute(statement)?;
            if flow != Flow::Next {
                break;
            }
        }
        self.depth -= 1;
        Ok(flow)
    }

    /// Runs a block in the scope that was opened for it.
    fn run_and_close(&mut self, block: &Block) -> Result<Flow> {
        let flow = self.run(block)?;
        self.scopes.pop();
        Ok(flow)
    }

    /// Likewise, and gives what the block prints.
    fn capture(&mut self, block: &Block) -> Result<Value> {
        let (outer, line) = (mem::replace(&mut self.out, Writer::new(self.budget)), self.line);
        self.run_and_close(block)?;
        self.line = line;
        mem::replace(&mut self.out, outer).finish()
    }

    fn execute(&mut self, statement: &Statement) -> Result<Flow> {
        match statement {
            Statement::Print(value) => self.evaluate(value).and_then(|value| self.out.print(&value))?,
            Statement::Set(target, value) => {
                self.evaluate(value).and_then(|value| self.assign(target, value))?
            }
            Statement::If(branches) => {
                for (condition, block) in branches {
                    if self.evaluate(condition)?.is_true() {
                        return self.run(block);
                    }
                }
            }
            Statement::For(repetition) => return self.repeat(repetition),
            Statement::With(variables, block) => {
                let values = self.evaluate_all(&mut variables.iter().map(|(_, value)| value))?;
                self.open_scope();
                variables
                    .iter()
                    .zip(values)
                    .try_for_each(|((target, _), value)| self.assign(target, value))?;
                return self.run_and_close(block);
            }
            Statement::Break => return Ok(Flow::Break),
            Statement::Continue => return Ok(Flow::Continue),
        }
        Ok(Flow::Next)
    }

    /// Opens a scope for the item, if it passes the condition.
    fn admit(&mut self, item: &Value, target: &Target, condition: Option<&Expression>) -> Result<bool> {
        self.open_scope();
        self.assign(target, item.clone())?;
        let passes = condition.map_or(Ok(Value::Bool(true)), |condition| self.evaluate(condition))?.is_true();
        self.scopes.pop_if(|_| !passes);
        Ok(passes)
    }

    fn repeat(
        &mut self,
        Loop { target, items, condition, looks_ahead, body, otherwise }: &Loop,
    ) -> Result<Flow> {
        let (mut items, mut condition) = (self.evaluate(items)?.iterate(self.budget)?, condition.as_ref());
        if *looks_ahead && condition.is_some() {
            let mut passed = Vec::new();
            for item in items.iter() {
                if self.admit(item, target, condition)? {
                    self.scopes.pop();
                    passed.push(item.clone());
                }
            }
            (items, condition) = (Items::new(passed, self.budget)?, None);
        }
        let (name, mut has_finished_a_turn) = (Rc::new(Text::new("loop", false)), false);
        for (index, item) in items.iter().enumerate() {
            if self.admit(item, target, condition)? {
                if *looks_ahead {
                    self.define(&name, Value::Loop(items.clone(), index))?;
                }
                // Jinja does not count a turn that is cut short.
                match self.run_and_close(body)? {
                    Flow::Next => has_finished_a_turn = true,
                    Flow::Continue => {}
                    Flow::Break => break,
                }
            }
        }
        if has_finished_a_turn {
            return Ok(Flow::Next);
        }
        self.open_scope();
        self.run_and_close(otherwise)
    }

    fn evaluate_all(&mut self, expressions: &mut dyn Iterator<Item = &Expression>) -> Result<Vec<Value>> {
        expressions.map(|expression| self.evaluate(expression)).collect()
    }

    fn evaluate(&mut self, expression: &Expression) -> Result<Value> {
        self.descend()?;
        let value = match expression {
            Expression::Constant(value) => value.clone(),
            Expression::Variable(name) => self.look_up(name)?,
            Expression::Items(shape, items) => match (shape, self.evaluate_all(&mut items.iter())?) {
                (Shape::Dict, entries) => Value::dict(&entries, self.budget)?,
                (_, values) => Value::items(*shape, values, self.budget)?,
            },
            Expression::Macro(index) => Value::Macro { index: *index, scope: self.scopes.len() - 1 },
            Expression::Captured(block) => {
                self.open_scope();
                self.capture(block)?
            }
            Expression::Choice(parts) => {
                let chosen = if self.evaluate(&parts[0])?.is_true() { 1 } else { 2 };
                self.evaluate(&parts[chosen])?
            }
            Expression::Chain(first, links) => {
                let first = self.evaluate(first)?;
                links.iter().try_fold(first, |value, link| self.follow(value, link))?
            }
            Expression::Comparison(first, others) => Value::Bool(self.holds(first, others)?),
        };
        self.depth -= 1;
        Ok(value)
    }

    fn holds(&mut self, first: &Expression, others: &[(&str, Expression)]) -> Result<bool> {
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

    fn follow(&mut self, value: Value, link: &Link) -> Result<Value> {
        let budget = self.budget;
        budget.step()?;
        match link {
            Link::Operator(operator @ ("and" | "or"), right) => {
                if value.is_true() == (*operator == "or") {
                    Ok(value)
                } else {
                    self.evaluate(right)
                }
            }
            Link::Operator(operator, right) => calculate(&value, operator, &self.evaluate(right)?, budget),
            Link::Not => Ok(Value::Bool(!value.is_true())),
            Link::Sign(factor) if value.as_float().is_some() => {
                calculate(&value, "*", &Value::Int(*factor), budget)
            }
            Link::Sign(_) => Err(value.is_not("a number")),
            Link::Attribute(name) => self.get(&value, &Value::Text(name.clone()), true),
            Link::Item(key) => self.evaluate(key).and_then(|key| self.get(&value, &key, false)),
            Link::Slice(bounds) => {
                let bounds =
                    [self.evaluate(&bounds[0])?, self.evaluate(&bounds[1])?, self.evaluate(&bounds[2])?];
                value.slice(&bounds, budget)
            }
            Link::Call(call) => self.arguments(call).and_then(|arguments| self.call(&value, arguments)),
            Link::Filter(name, call) => filters::apply(&value, name, &self.arguments(call)?, budget),
            Link::Test(name, call) => {
                checks::check(&value, name, &self.arguments(call)?.positional, budget).map(Value::Bool)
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
