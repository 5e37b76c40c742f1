//! Parses a template's tags.

use std::{mem, rc::Rc};

use minnow_engine::Result;

use super::{
    Template, Text, Value, at_line,
    expressions::Parser,
    fail,
    lexer::{Token, tokenize},
    syntax::{Block, Expression, Link, Loop, Macro, Name, Statement, Target},
};

/// The largest real templates have about 20 kB.
const MAX_SOURCE_BYTES: usize = 512 << 10;

pub fn parse(source: &str) -> Result<Template> {
    if source.len() > MAX_SOURCE_BYTES {
        return fail(&["the chat template is larger than the limit of 512 KiB"]);
    }
    let source = source.replace("\r\n", "\n").replace('\r', "\n");
    let mut parser = Parser::default();
    parser.tokens = tokenize(&source)?;
    parser.tokens.reverse();
    let body = parser.block(&[]).map_err(|cause| at_line(&cause, parser.line))?;
    Ok(Template { body, macros: parser.macros })
}

impl Parser<'_> {
    /// Up to the name of a tag that is one of `ends`. With none, up to the end of the template.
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
                _ if ends.contains(&self.word(0)) => return Ok(block),
                _ => {
                    let statement = self.nested(Self::statement)?;
                    self.expect("%}").map(|()| statement)?
                }
            };
            block.push((statement, line));
        }
        ends.last().map_or(Ok(block), |end| fail(&["expected ", end]))
    }

    /// From the end of one tag to the name of another.
    fn body(&mut self, ends: &[&str], is_in_loop: bool) -> Result<Block> {
        self.accept(":");
        self.expect("%}")?;
        let outer = mem::replace(&mut self.is_in_loop, is_in_loop);
        let block = self.block(ends);
        self.is_in_loop = outer;
        block
    }

    /// Also takes the name `end`.
    fn body_until(&mut self, end: &str, is_in_loop: bool) -> Result<Block> {
        let block = self.body(&[end], is_in_loop)?;
        self.expect(end).map(|()| block)
    }

    /// From a tag's name to before the last `%}`.
    fn statement(&mut self) -> Result<Statement> {
        let name = self.name()?;
        Ok(match &name[..] {
            "if" => self.branches()?,
            "for" => self.repetition()?,
            "set" => {
                let target = self.target()?;
                let value = if self.accept("=") {
                    self.tuple(Self::expression)?
                } else {
                    self.captured(None, "endset")?
                };
                Statement::Set(target, value)
            }
            "filter" => {
                let first = Link::Filter(self.name()?, self.call()?);
                Statement::Print(self.captured(Some(first), "endfilter")?)
            }
            "macro" => {
                let (name, parameters) = (self.name()?, self.parameters()?);
                Statement::Set(Target::Variable(name), self.definition(parameters, "endmacro")?)
            }
            "call" => self.call_block()?,
            "with" => {
                let mut variables = Vec::new();
                while self.word(0) != "%}" {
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

    fn branches(&mut self) -> Result<Statement> {
        let mut branches = Vec::new();
        while branches.is_empty() || self.accept("elif") {
            branches.push((
                self.tuple(Self::unconditional)?,
                self.body(&["elif", "else", "endif"], self.is_in_loop)?,
            ));
        }
        if self.accept("else") {
            branches.push((Expression::Constant(Value::Bool(true)), self.body(&["endif"], self.is_in_loop)?));
        }
        self.expect("endif").map(|()| Statement::If(branches))
    }

    fn repetition(&mut self) -> Result<Statement> {
        let target = self.target()?;
        self.expect("in")?;
        let items = self.tuple(Self::unconditional)?;
        let condition = if self.accept("if") { Some(self.expression()?) } else { None };
        let mentions = self.loop_mentions;
        let body = self.body(&["else", "endfor"], true)?;
        let looks_ahead = self.loop_mentions > mentions;
        let otherwise =
            if self.accept("else") { self.body(&["endfor"], self.is_in_loop)? } else { Vec::new() };
        self.expect("endfor")?;
        Ok(Statement::For(Box::new(Loop { target, items, condition, looks_ahead, body, otherwise })))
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

    /// A block's text, through the filters that come before it.
    fn captured(&mut self, first: Option<Link>, end: &str) -> Result<Expression> {
        let mut filters = Vec::from_iter(first);
        while self.accept("|") {
            filters.push(Link::Filter(self.name()?, self.call()?));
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

    fn definition(&mut self, parameters: Vec<(Name, Option<Expression>)>, end: &str) -> Result<Expression> {
        let body = self.body_until(end, false)?;
        self.macros.push(Macro { parameters, body });
        Ok(Expression::Macro(self.macros.len() - 1))
    }

    /// Its body is a macro, which the call is given as `caller`.
    fn call_block(&mut self) -> Result<Statement> {
        let parameters = if self.word(0) == "(" { self.parameters()? } else { Vec::new() };
        let (callee, mut call) = (Expression::Variable(self.name()?), self.call()?);
        call.push((Some(Rc::new(Text::new("caller", false))), self.definition(parameters, "endcall")?));
        Ok(Statement::Print(callee.then(Link::Call(call))))
    }
}
