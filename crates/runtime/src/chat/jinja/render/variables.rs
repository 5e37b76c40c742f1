use minnow_engine::Result;

use crate::chat::jinja::{Budget, Value, syntax::Name};

/// Those of a scope or a namespace. They are few, so a list serves.
#[derive(Default)]
pub struct Variables(pub Vec<(Name, Value)>);

impl Variables {
    fn place(&self, name: &str, budget: &Budget) -> Result<Option<usize>> {
        budget.spend(self.0.len() + 1, 1)?;
        Ok(self.0.iter().position(|(known, _)| known[..] == *name))
    }

    pub fn get(&self, name: &str, budget: &Budget) -> Result<Option<Value>> {
        Ok(self.place(name, budget)?.map(|index| self.0[index].1.clone()))
    }

    pub fn set(&mut self, name: &Name, value: Value, budget: &Budget) -> Result<()> {
        budget.spend(1, Budget::STEP + name.len())?;
        match self.place(name, budget)? {
            Some(index) => self.0[index].1 = value,
            None => self.0.push((name.clone(), value)),
        }
        Ok(())
    }
}
