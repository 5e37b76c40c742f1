use std::rc::Rc;

use minnow_engine::Result;

use super::{Text, Value, fail};

#[derive(Default)]
pub struct Arguments {
    pub positional: Vec<Value>,
    pub named: Vec<(Rc<Text>, Value)>,
}

impl Arguments {
    /// Gives each parameter its argument. One that has none is undefined.
    pub fn bind<const N: usize>(&self, parameters: [&str; N]) -> Result<[&Value; N]> {
        let mut bound = [None; N];
        self.bind_into(&parameters, &mut bound)?;
        Ok(bound.map(|value| value.unwrap_or(&Value::Undefined)))
    }

    pub fn bind_into<'a>(&'a self, parameters: &[&str], bound: &mut [Option<&'a Value>]) -> Result<()> {
        if self.positional.len() > parameters.len() {
            return fail(&["a call has too many arguments"]);
        }
        bound.iter_mut().zip(&self.positional).for_each(|(slot, value)| *slot = Some(value));
        for (name, value) in &self.named {
            match parameters.iter().position(|parameter| **parameter == name[..]) {
                Some(index) if bound[index].is_none() => bound[index] = Some(value),
                _ => return fail(&["a call has the unexpected argument ", name]),
            }
        }
        Ok(())
    }

    /// The named ones, as keys and values in turn.
    pub fn entries(&self) -> Vec<Value> {
        self.named.iter().flat_map(|(name, value)| [Value::Text(name.clone()), value.clone()]).collect()
    }
}

impl Value {
    /// An optional argument, which `None` also leaves out.
    pub(super) fn given(&self) -> Option<&Self> {
        Some(self).filter(|value| !matches!(value, Self::Undefined | Self::None))
    }

    pub(super) fn int_or(&self, default: i64) -> Result<i64> {
        self.given().map_or(Ok(default), Self::int)
    }
}
