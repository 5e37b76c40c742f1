//! A parsed template.

use std::rc::Rc;

use super::{Text, Value};

pub type Name = Rc<Text>;
/// Statements, each with its line.
pub type Block = Vec<(Statement, u32)>;
/// Arguments, each with its name if it has one.
pub type Call = Vec<(Option<Name>, Expression)>;

pub struct Template {
    pub(super) body: Block,
    pub(super) macros: Vec<Macro>,
}

pub struct Macro {
    /// With their defaults.
    pub parameters: Vec<(Name, Option<Expression>)>,
    pub body: Block,
}

pub enum Statement {
    Print(Expression),
    /// The first block whose condition holds is run.
    If(Vec<(Expression, Block)>),
    For(Box<Loop>),
    Set(Target, Expression),
    /// A block with variables of its own.
    With(Vec<(Target, Expression)>, Block),
    Break,
    Continue,
}

pub struct Loop {
    pub target: Target,
    pub items: Expression,
    pub condition: Option<Expression>,
    /// Whether the body names `loop`, which must then know what passes the condition beforehand.
    pub looks_ahead: bool,
    pub body: Block,
    pub otherwise: Block,
}

pub enum Target {
    Variable(Name),
    /// A namespace and its attribute.
    Attribute(Name, Name),
    Tuple(Vec<Target>),
}

pub enum Expression {
    Constant(Value),
    Variable(Name),
    Items(super::Shape, Vec<Expression>),
    /// An index into the template's macros.
    Macro(usize),
    /// What a block prints.
    Captured(Block),
    /// The condition, and the values for true and false.
    Choice(Box<[Expression; 3]>),
    /// A value and what is done to it, in order. Being flat, a long sum needs no deep recursion.
    Chain(Box<Expression>, Vec<Link>),
    /// As in `a < b <= c`.
    Comparison(Box<Expression>, Vec<(&'static str, Expression)>),
}

pub enum Link {
    Operator(&'static str, Expression),
    Not,
    /// The factor of a sign: 1 or −1.
    Sign(i64),
    Attribute(Name),
    Item(Expression),
    Slice(Box<[Expression; 3]>),
    Call(Call),
    Filter(Name, Call),
    Test(Name, Call),
}

impl Expression {
    pub fn then(self, link: Link) -> Self {
        match self {
            Self::Chain(first, mut links) => {
                links.push(link);
                Self::Chain(first, links)
            }
            first => Self::Chain(Box::new(first), vec![link]),
        }
    }
}
