//! The abstract syntax tree of a template.

use std::rc::Rc;

use crate::{Text, Value};

pub type Name = Rc<Text>;
/// Statements, each with its line.
pub type Block = Vec<(Statement, u32)>;
/// Arguments, each with its name if it has one.
pub type Call = Vec<(Option<Name>, Expression)>;

pub struct Template {
    pub(crate) body: Block,
    pub(crate) macros: Vec<Macro>,
}

pub struct Macro {
    /// Each parameter's name and default value.
    pub parameters: Vec<(Name, Option<Expression>)>,
    pub body: Block,
}

pub enum Statement {
    Print(Expression),
    /// The first block whose condition holds is run.
    If(Vec<(Expression, Block)>),
    For(Box<Loop>),
    Set(Target, Expression),
    /// A block with its own scope, and the variables that are set in it.
    With(Vec<(Target, Expression)>, Block),
    Break,
    Continue,
}

pub struct Loop {
    pub target: Target,
    pub items: Expression,
    pub condition: Option<Expression>,
    /// Whether the body mentions `loop`. If so, the items are filtered by the condition first, since
    /// `loop.length` and `loop.last` count only those that pass.
    pub uses_loop_variable: bool,
    pub body: Block,
    pub else_branch: Block,
}

/// The left side of an assignment, or a loop's variable.
pub enum Target {
    Variable(Name),
    /// A namespace and its attribute.
    Attribute(Name, Name),
    Tuple(Vec<Target>),
}

pub enum Expression {
    Constant(Value),
    Variable(Name),
    Items(crate::Collection, Vec<Expression>),
    /// An index into the template's macros.
    Macro(usize),
    /// A block's output, as a string.
    Captured(Block),
    /// `a if condition else b`, as `[condition, a, b]`.
    Conditional(Box<[Expression; 3]>),
    /// A value and the operations applied to it, left to right. The list is flat, so that a long sum needs no
    /// deep recursion.
    Chain(Box<Expression>, Vec<Operation>),
    /// As in `a < b <= c`.
    Comparison(Box<Expression>, Vec<(&'static str, Expression)>),
}

pub enum Operation {
    Operator(&'static str, Expression),
    Not,
    /// Unary plus or minus, as a factor of 1 or −1.
    Sign(i64),
    Attribute(Name),
    Item(Expression),
    Slice(Box<[Expression; 3]>),
    Call(Call),
    Filter(Name, Call),
    Test(Name, Call),
}

impl Expression {
    pub fn then(self, operation: Operation) -> Self {
        match self {
            Self::Chain(first, mut operations) => {
                operations.push(operation);
                Self::Chain(first, operations)
            }
            first => Self::Chain(Box::new(first), vec![operation]),
        }
    }
}
