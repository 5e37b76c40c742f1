//! The recursive-descent parser of statements: `{% if %}`, `{% for %}`, `{% set %}` and the other tags.

use std::{mem, rc::Rc};

use crate::{
    Error, ErrorKind, Result, Template, Text, Value,
    ast::{Block, Expression, Loop, Macro, Name, Operation, Statement, Target},
    expressions::Parser,
    fail,
    lexer::{Token, tokenize},
};

/// The largest real templates have about 20 kB.
pub const MAX_SOURCE_BYTES: usize = 512 << 10;

pub fn parse(source: &str) -> Result<Template> {
    if source.len() > MAX_SOURCE_BYTES {
        return Err(Error::new(ErrorKind::SourceTooLarge));
    }
    let source = source.replace("\r\n", "\n").replace('\r', "\n");
    let mut parser = Parser::default();
    parser.tokens = tokenize(&source)?;
    parser.tokens.reverse();
    let body = parser.block(&[]).map_err(|cause| cause.at_line(parser.line))?;
    Ok(Template { body, macros: parser.macros })
}

impl Parser<'_> {
    /// Parses statements until the next token is a tag name in `ends`. If `ends` is empty, parses to the end
    /// of the template.
    fn block(&mut self, ends: &[&str]) -> Result<Block> {
        let mut block = Vec::new();
        while let Some(token) = self.next() {
            let line = self.line;
            let statement = match token {
                Token::Data("") => continue,
                Token::Data(text) => Statement::Print(Expression::Constant(Value::text(text, false))),
                Token::Symbol("{{") => {
                    let value = self.tuple(Self::expression)?;
                    self.expect("}}").map(|()| Statement::Print(value))?
                }
                _ if ends.contains(&self.peek(0)) => return Ok(block),
                _ => {
                    let statement = self.nested(Self::statement)?;
                    self.expect("%}").map(|()| statement)?
                }
            };
            block.push((statement, line));
        }
        ends.last().map_or(Ok(block), |end| fail(&["expected ", end]))
    }

    /// Parses the `%}` that closes the current tag, and then a block.
    fn body(&mut self, ends: &[&str], is_in_loop: bool) -> Result<Block> {
        self.accept(":");
        self.expect("%}")?;
        let outer = mem::replace(&mut self.is_in_loop, is_in_loop);
        let block = self.block(ends);
        self.is_in_loop = outer;
        block
    }

    /// Parses a body, and consumes the tag name `end` after it.
    fn body_until(&mut self, end: &str, is_in_loop: bool) -> Result<Block> {
        let block = self.body(&[end], is_in_loop)?;
        self.expect(end).map(|()| block)
    }

    /// Parses a statement, from its tag's name up to but excluding its last `%}`.
    fn statement(&mut self) -> Result<Statement> {
        let name = self.name()?;
        Ok(match &name[..] {
            "if" => self.if_statement()?,
            "for" => self.for_statement()?,
            "set" => {
                let target = self.target()?;
                let value = if self.accept("=") {
                    self.tuple(Self::expression)?
                } else {
                    self.captured_block(None, "endset")?
                };
                Statement::Set(target, value)
            }
            "filter" => {
                let first = Operation::Filter(self.name()?, self.call()?);
                Statement::Print(self.captured_block(Some(first), "endfilter")?)
            }
            "macro" => {
                let name = self.name()?;
                let parameters = self.parameters()?;
                Statement::Set(Target::Variable(name), self.macro_body(parameters, "endmacro")?)
            }
            "call" => self.call_block()?,
            "with" => {
                let mut variables = Vec::new();
                while self.peek(0) != "%}" {
                    let target = self.target()?;
                    self.expect("=")?;
                    variables.push((target, self.expression()?));
                    self.accept(",");
                }
                Statement::With(variables, self.body_until("endwith", self.is_in_loop)?)
            }
            // transformers marks the assistant's text with this, for training.
            "generation" => Statement::With(Vec::new(), self.body_until("endgeneration", false)?),
            "break" if self.is_in_loop => Statement::Break,
            "continue" if self.is_in_loop => Statement::Continue,
            _ => return fail(&["unexpected tag ", &name]),
        })
    }

    fn if_statement(&mut self) -> Result<Statement> {
        let mut branches = Vec::new();
        while branches.is_empty() || self.accept("elif") {
            branches.push((
                self.tuple(Self::expression_without_if)?,
                self.body(&["elif", "else", "endif"], self.is_in_loop)?,
            ));
        }
        if self.accept("else") {
            branches.push((Expression::Constant(Value::Bool(true)), self.body(&["endif"], self.is_in_loop)?));
        }
        self.expect("endif").map(|()| Statement::If(branches))
    }

    fn for_statement(&mut self) -> Result<Statement> {
        let target = self.target()?;
        self.expect("in")?;
        let items = self.tuple(Self::expression_without_if)?;
        let condition = if self.accept("if") { Some(self.expression()?) } else { None };
        let mentions = self.loop_mentions;
        let body = self.body(&["else", "endfor"], true)?;
        let uses_loop_variable = self.loop_mentions > mentions;
        let else_branch =
            if self.accept("else") { self.body(&["endfor"], self.is_in_loop)? } else { Vec::new() };
        self.expect("endfor")?;
        Ok(Statement::For(Box::new(Loop { target, items, condition, uses_loop_variable, body, else_branch })))
    }

    fn target(&mut self) -> Result<Target> {
        let mut targets = Vec::new();
        while targets.is_empty() || self.accept(",") {
            targets.push(if self.accept("(") {
                let inner = self.nested(Self::target)?;
                self.expect(")").map(|()| inner)?
            } else {
                let name = self.name()?;
                if self.accept(".") { Target::Attribute(name, self.name()?) } else { Target::Variable(name) }
            });
        }
        Ok(if targets.len() == 1 { targets.swap_remove(0) } else { Target::Tuple(targets) })
    }

    /// Parses a block whose output is captured and passed through the filters in its opening tag.
    fn captured_block(&mut self, first: Option<Operation>, end: &str) -> Result<Expression> {
        let mut filters = Vec::from_iter(first);
        while self.accept("|") {
            filters.push(Operation::Filter(self.name()?, self.call()?));
        }
        Ok(Expression::Chain(Box::new(Expression::Captured(self.body_until(end, false)?)), filters))
    }

    fn parameters(&mut self) -> Result<Vec<(Name, Option<Expression>)>> {
        let mut parameters = Vec::new();
        self.expect("(")?;
        self.list(")", &mut |parser| {
            parameters
                .push((parser.name()?, if parser.accept("=") { Some(parser.expression()?) } else { None }));
            Ok(())
        })?;
        Ok(parameters)
    }

    fn macro_body(&mut self, parameters: Vec<(Name, Option<Expression>)>, end: &str) -> Result<Expression> {
        let body = self.body_until(end, false)?;
        self.macros.push(Macro { parameters, body });
        Ok(Expression::Macro(self.macros.len() - 1))
    }

    /// Parses `{% call %}`. Its body becomes a macro, which the callee receives as `caller`.
    fn call_block(&mut self) -> Result<Statement> {
        let parameters = if self.peek(0) == "(" { self.parameters()? } else { Vec::new() };
        let callee = Expression::Variable(self.name()?);
        let mut call = self.call()?;
        call.push((Some(Rc::new(Text::new("caller", false))), self.macro_body(parameters, "endcall")?));
        Ok(Statement::Print(callee.then(Operation::Call(call))))
    }
}
