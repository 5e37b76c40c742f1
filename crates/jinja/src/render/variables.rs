//! The variables of a scope, or the attributes of a namespace.

use crate::{Budget, Result, Value, ast::Name};

/// There are few, so a linear search is enough.
#[derive(Default)]
pub struct Variables(pub Vec<(Name, Value)>);

impl Variables {
    fn index_of(&self, name: &str, budget: &Budget) -> Result<Option<usize>> {
        budget.spend(self.0.len() + 1, 1)?;
        Ok(self.0.iter().position(|(known, _)| known[..] == *name))
    }

    pub fn get(&self, name: &str, budget: &Budget) -> Result<Option<Value>> {
        Ok(self.index_of(name, budget)?.map(|index| self.0[index].1.clone()))
    }

    pub fn set(&mut self, name: &Name, value: Value, budget: &Budget) -> Result<()> {
        budget.spend(1, Budget::STEP + name.len())?;
        match self.index_of(name, budget)? {
            Some(index) => self.0[index].1 = value,
            None => self.0.push((name.clone(), value)),
        }
        Ok(())
    }
}
