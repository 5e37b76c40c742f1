//! Binds a call's positional and keyword arguments to parameters, as Python does.

use std::rc::Rc;

use crate::{Result, Text, Value, fail};

#[derive(Default)]
pub struct Arguments {
    pub positional: Vec<Value>,
    pub named: Vec<(Rc<Text>, Value)>,
}

impl Arguments {
    /// Returns the argument for each parameter. A missing one is undefined.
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

    /// The keyword arguments, as `[name, value, …]`.
    pub fn entries(&self) -> Vec<Value> {
        self.named.iter().flat_map(|(name, value)| [Value::Text(name.clone()), value.clone()]).collect()
    }
}

impl Value {
    /// Reads an optional argument. Both undefined and `None` count as absent.
    pub(crate) fn as_option(&self) -> Option<&Self> {
        Some(self).filter(|value| !matches!(value, Self::Undefined | Self::None))
    }

    pub(crate) fn int_or(&self, default: i64) -> Result<i64> {
        self.as_option().map_or(Ok(default), Self::int)
    }
}
