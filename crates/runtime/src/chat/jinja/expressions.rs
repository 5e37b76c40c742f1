//! Parses expressions, with Jinja's precedence.

use std::rc::Rc;

use minnow_engine::Result;

use super::{
    Shape, Text, Value, fail,
    lexer::Token,
    operators::COMPARISONS,
    syntax::{Call, Expression, Link, Macro, Name},
};

/// Of blocks and brackets together. Real templates reach about 15.
const MAX_NESTING: u32 = 64;

/// The binary operators, from the loosest. `not` comes before the comparisons.
const LEVELS: [&[&str]; 7] =
    [&["or"], &["and"], COMPARISONS, &["+", "-"], &["~"], &["*", "/", "//", "%"], &["**"]];

#[derive(Default)]
pub struct Parser<'a> {
    /// The next one is last.
    pub tokens: Vec<(Token<'a>, u32)>,
    pub line: u32,
    nesting: u32,
    pub macros: Vec<Macro>,
    /// How often `loop` has been named.
    pub loop_mentions: usize,
    pub is_in_loop: bool,
}

impl<'a> Parser<'a> {
    /// The name or symbol that is `ahead` of the next token, or nothing.
    pub fn word(&self, ahead: usize) -> &'a str {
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
        self.word(0) == word && self.next().is_some()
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
        self.deepen()?;
        let parsed = parse(self);
        self.nesting = outer;
        parsed
    }

    fn deepen(&mut self) -> Result<()> {
        self.nesting += 1;
        if self.nesting > MAX_NESTING { fail(&["it is nested too deeply"]) } else { Ok(()) }
    }

    /// Parses what is between commas, up to and with `close`. Gives whether there was a comma.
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
        if self.word(0) != "," {
            return Ok(first);
        }
        let mut items = vec![first];
        while self.accept(",") && !matches!(self.word(0), ")" | "}}" | "%}") {
            items.push(parse(self)?);
        }
        Ok(Expression::Items(Shape::Tuple, items))
    }

    pub fn expression(&mut self) -> Result<Expression> {
        self.nested(|parser| {
            let mut value = parser.unconditional()?;
            while parser.accept("if") {
                parser.deepen()?;
                let condition = parser.unconditional()?;
                let otherwise = if parser.accept("else") {
                    parser.expression()?
                } else {
                    Expression::Constant(Value::Undefined)
                };
                value = Expression::Choice(Box::new([condition, value, otherwise]));
            }
            Ok(value)
        })
    }

    /// One that leaves an `if` after it alone.
    pub fn unconditional(&mut self) -> Result<Expression> {
        self.binary(0)
    }

    fn binary(&mut self, level: usize) -> Result<Expression> {
        let Some(&operators) = LEVELS.get(level) else {
            return self.signed().and_then(|value| self.filters(value));
        };
        let compares = operators[0] == COMPARISONS[0];
        if compares && self.accept("not") {
            return Ok(self.nested(|parser| parser.binary(level))?.then(Link::Not));
        }
        let (first, mut others) = (self.binary(level + 1)?, Vec::new());
        loop {
            let word = if [self.word(0), self.word(1)] == ["not", "in"] { "not in" } else { self.word(0) };
            let Some(&operator) = operators.iter().find(|&&operator| operator == word) else { break };
            operator.split(' ').try_for_each(|word| self.expect(word))?;
            others.push((operator, self.binary(level + 1)?));
        }
        Ok(match compares && !others.is_empty() {
            true => Expression::Comparison(Box::new(first), others),
            false => others
                .into_iter()
                .fold(first, |left, (operator, right)| left.then(Link::Operator(operator, right))),
        })
    }

    fn signed(&mut self) -> Result<Expression> {
        for (sign, factor) in [("-", -1), ("+", 1)] {
            if self.accept(sign) {
                return Ok(self.nested(Self::signed)?.then(Link::Sign(factor)));
            }
        }
        self.postfixed()
    }

    fn postfixed(&mut self) -> Result<Expression> {
        let mut value = self.primary()?;
        loop {
            let link = match self.word(0) {
                "(" => Link::Call(self.call()?),
                "[" => self.subscript()?,
                "." => {
                    self.next();
                    match self.word(0) {
                        "" => Link::Item(self.primary()?),
                        _ => Link::Attribute(self.name()?),
                    }
                }
                _ => return Ok(value),
            };
            value = value.then(link);
        }
    }

    fn subscript(&mut self) -> Result<Link> {
        self.expect("[")?;
        let mut bounds = [(); 3].map(|()| Expression::Constant(Value::None));
        for (index, bound) in bounds.iter_mut().enumerate() {
            if !matches!(self.word(0), ":" | "]") {
                *bound = self.expression()?;
                if index == 0 && self.accept("]") {
                    let [key, ..] = bounds;
                    return Ok(Link::Item(key));
                }
            }
            if index == 0 {
                self.expect(":")?;
            } else if index == 2 || !self.accept(":") {
                break;
            }
        }
        self.expect("]").map(|()| Link::Slice(Box::new(bounds)))
    }

    /// The arguments in brackets, if there are any.
    pub fn call(&mut self) -> Result<Call> {
        let mut call = Vec::new();
        if self.accept("(") {
            self.list(")", &mut |parser| {
                let name = if parser.word(1) == "=" { Some(parser.name()?) } else { None };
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
                value = value.then(Link::Filter(self.name()?, self.call()?));
            } else if self.accept("is") {
                let (is_negated, name) = (self.accept("not"), self.name()?);
                let has_bare_argument = match self.tokens.last() {
                    Some((Token::Name(word), _)) => !matches!(*word, "else" | "or" | "and"),
                    Some((token, _)) => matches!(token, Token::Constant(_) | Token::Symbol("[" | "{")),
                    None => false,
                };
                let call = if has_bare_argument { vec![(None, self.postfixed()?)] } else { self.call()? };
                value = value.then(Link::Test(name, call));
                value = if is_negated { value.then(Link::Not) } else { value };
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
                    None => Expression::Items(if open == "(" { Shape::Tuple } else { Shape::List }, items),
                }
            }
            Some(Token::Symbol("{")) => {
                self.list("}", &mut |parser| {
                    items.push(parser.expression()?);
                    parser.expect(":")?;
                    parser.expression().map(|value| items.push(value))
                })?;
                Expression::Items(Shape::Dict, items)
            }
            _ => return fail(&["expected an expression"]),
        })
    }
}
