//! The recursive-descent parser of expressions, with Jinja's operator precedence.

use std::rc::Rc;

use crate::{
    Collection, Result, Text, Value,
    ast::{Call, Expression, Macro, Name, Operation},
    fail,
    lexer::Token,
    operators::COMPARISONS,
};

/// The limit on nested blocks and brackets together. Real templates reach about 15.
const MAX_NESTING: u32 = 64;

/// The binary operators, from the lowest precedence to the highest. `not` binds just less tightly than a
/// comparison.
const PRECEDENCE: [&[&str]; 7] =
    [&["or"], &["and"], COMPARISONS, &["+", "-"], &["~"], &["*", "/", "//", "%"], &["**"]];

#[derive(Default)]
pub struct Parser<'a> {
    /// The remaining tokens in reverse order, each with its line.
    pub tokens: Vec<(Token<'a>, u32)>,
    pub line: u32,
    nesting: u32,
    pub macros: Vec<Macro>,
    /// How many times the variable `loop` has been mentioned so far.
    pub loop_mentions: usize,
    pub is_in_loop: bool,
}

impl<'a> Parser<'a> {
    /// The name or symbol `ahead` tokens after the next one. Empty for any other token.
    pub fn peek(&self, ahead: usize) -> &'a str {
        match self.tokens.iter().nth_back(ahead) {
            Some((Token::Name(word), _)) => word,
            Some((Token::Symbol(word), _)) => word,
            _ => "",
        }
    }

    pub fn next(&mut self) -> Option<Token<'a>> {
        let token;
        (token, self.line) = self.tokens.pop()?;
        Some(token)
    }

    pub fn accept(&mut self, word: &str) -> bool {
        self.peek(0) == word && self.next().is_some()
    }

    pub fn expect(&mut self, word: &str) -> Result<()> {
        if self.accept(word) { Ok(()) } else { fail(&["expected ", word]) }
    }

    pub fn name(&mut self) -> Result<Name> {
        match self.next() {
            Some(Token::Name(name)) => Ok(Rc::new(Text::new(name, false))),
            _ => fail(&["expected a name"]),
        }
    }

    pub fn nested<T>(&mut self, parse: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let outer = self.nesting;
        self.descend()?;
        let parsed = parse(self);
        self.nesting = outer;
        parsed
    }

    fn descend(&mut self) -> Result<()> {
        self.nesting += 1;
        if self.nesting > MAX_NESTING { fail(&["it is nested too deeply"]) } else { Ok(()) }
    }

    /// Parses comma-separated items, and the `close` after them. Returns whether there was a comma.
    pub fn list(&mut self, close: &str, item: &mut dyn FnMut(&mut Self) -> Result<()>) -> Result<bool> {
        let mut has_comma = false;
        while !self.accept(close) {
            item(self)?;
            if !self.accept(",") {
                return self.expect(close).map(|()| has_comma);
            }
            has_comma = true;
        }
        Ok(has_comma)
    }

    /// An expression, or several that make a tuple.
    pub fn tuple(&mut self, parse: fn(&mut Self) -> Result<Expression>) -> Result<Expression> {
        let first = parse(self)?;
        if self.peek(0) != "," {
            return Ok(first);
        }
        let mut items = vec![first];
        while self.accept(",") && !matches!(self.peek(0), ")" | "}}" | "%}") {
            items.push(parse(self)?);
        }
        Ok(Expression::Items(Collection::Tuple, items))
    }

    pub fn expression(&mut self) -> Result<Expression> {
        self.nested(|parser| {
            let mut value = parser.expression_without_if()?;
            while parser.accept("if") {
                parser.descend()?;
                let condition = parser.expression_without_if()?;
                let else_branch = if parser.accept("else") {
                    parser.expression()?
                } else {
                    Expression::Constant(Value::Undefined)
                };
                value = Expression::Conditional(Box::new([condition, value, else_branch]));
            }
            Ok(value)
        })
    }

    /// Parses an expression without consuming an inline `if` after it.
    pub fn expression_without_if(&mut self) -> Result<Expression> {
        self.binary(0)
    }

    fn binary(&mut self, level: usize) -> Result<Expression> {
        let Some(&operators) = PRECEDENCE.get(level) else {
            return self.unary().and_then(|value| self.filters(value));
        };
        let compares = operators[0] == COMPARISONS[0];
        if compares && self.accept("not") {
            return Ok(self.nested(|parser| parser.binary(level))?.then(Operation::Not));
        }
        let first = self.binary(level + 1)?;
        let mut others = Vec::new();
        loop {
            let word = if [self.peek(0), self.peek(1)] == ["not", "in"] { "not in" } else { self.peek(0) };
            let Some(&operator) = operators.iter().find(|&&operator| operator == word) else { break };
            operator.split(' ').try_for_each(|word| self.expect(word))?;
            others.push((operator, self.binary(level + 1)?));
        }
        Ok(match compares && !others.is_empty() {
            true => Expression::Comparison(Box::new(first), others),
            false => others
                .into_iter()
                .fold(first, |left, (operator, right)| left.then(Operation::Operator(operator, right))),
        })
    }

    fn unary(&mut self) -> Result<Expression> {
        for (sign, factor) in [("-", -1), ("+", 1)] {
            if self.accept(sign) {
                return Ok(self.nested(Self::unary)?.then(Operation::Sign(factor)));
            }
        }
        self.postfix()
    }

    fn postfix(&mut self) -> Result<Expression> {
        let mut value = self.primary()?;
        loop {
            let operation = match self.peek(0) {
                "(" => Operation::Call(self.call()?),
                "[" => self.subscript()?,
                "." => {
                    self.next();
                    match self.peek(0) {
                        "" => Operation::Item(self.primary()?),
                        _ => Operation::Attribute(self.name()?),
                    }
                }
                _ => return Ok(value),
            };
            value = value.then(operation);
        }
    }

    fn subscript(&mut self) -> Result<Operation> {
        self.expect("[")?;
        let mut bounds = [(); 3].map(|()| Expression::Constant(Value::None));
        for (index, bound) in bounds.iter_mut().enumerate() {
            if !matches!(self.peek(0), ":" | "]") {
                *bound = self.expression()?;
                if index == 0 && self.accept("]") {
                    let [key, ..] = bounds;
                    return Ok(Operation::Item(key));
                }
            }
            if index == 0 {
                self.expect(":")?;
            } else if index == 2 || !self.accept(":") {
                break;
            }
        }
        self.expect("]").map(|()| Operation::Slice(Box::new(bounds)))
    }

    /// Parses a parenthesised list of arguments, if one comes next.
    pub fn call(&mut self) -> Result<Call> {
        let mut call = Vec::new();
        if self.accept("(") {
            self.list(")", &mut |parser| {
                let name = if parser.peek(1) == "=" { Some(parser.name()?) } else { None };
                name.iter().try_for_each(|_| parser.expect("="))?;
                parser.expression().map(|value| call.push((name, value)))
            })?;
        }
        Ok(call)
    }

    /// Applies the filters and tests that follow.
    pub fn filters(&mut self, mut value: Expression) -> Result<Expression> {
        loop {
            if self.accept("|") {
                value = value.then(Operation::Filter(self.name()?, self.call()?));
            } else if self.accept("is") {
                let is_negated = self.accept("not");
                let name = self.name()?;
                let has_bare_argument = match self.tokens.last() {
                    Some((Token::Name(word), _)) => !matches!(*word, "else" | "or" | "and"),
                    Some((token, _)) => matches!(token, Token::Constant(_) | Token::Symbol("[" | "{")),
                    None => false,
                };
                let call = if has_bare_argument { vec![(None, self.postfix()?)] } else { self.call()? };
                value = value.then(Operation::Test(name, call));
                value = if is_negated { value.then(Operation::Not) } else { value };
            } else {
                return Ok(value);
            }
        }
    }

    fn primary(&mut self) -> Result<Expression> {
        let mut items = Vec::new();
        Ok(match self.next() {
            Some(Token::Name("true" | "True")) => Expression::Constant(Value::Bool(true)),
            Some(Token::Name("false" | "False")) => Expression::Constant(Value::Bool(false)),
            Some(Token::Name("none" | "None")) => Expression::Constant(Value::None),
            Some(Token::Name(name)) => {
                self.loop_mentions += usize::from(name == "loop");
                Expression::Variable(Rc::new(Text::new(name, false)))
            }
            Some(Token::Constant(Value::Text(first))) => {
                let mut joined = String::from(&first[..]);
                while let Some((Token::Constant(Value::Text(next)), _)) = self.tokens.last() {
                    joined.push_str(next);
                    self.next();
                }
                Expression::Constant(Value::text(&joined, false))
            }
            Some(Token::Constant(number)) => Expression::Constant(number),
            Some(Token::Symbol(open @ ("(" | "["))) => {
                let close = if open == "(" { ")" } else { "]" };
                let has_comma =
                    self.list(close, &mut |parser| parser.expression().map(|item| items.push(item)))?;
                match items.pop_if(|_| open == "(" && !has_comma) {
                    Some(only) => only,
                    None => Expression::Items(
                        if open == "(" { Collection::Tuple } else { Collection::List },
                        items,
                    ),
                }
            }
            Some(Token::Symbol("{")) => {
                self.list("}", &mut |parser| {
                    items.push(parser.expression()?);
                    parser.expect(":")?;
                    parser.expression().map(|value| items.push(value))
                })?;
                Expression::Items(Collection::Dict, items)
            }
            _ => return fail(&["expected an expression"]),
        })
    }
}
