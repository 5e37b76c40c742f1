//! GGUF metadata: typed values and arrays, and checked access to them by key.

use alloc::{collections::BTreeMap, string::String, vec::Vec};

use crate::{Result, error};

/// The discriminant is the type's number in a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ValueType {
    U8,
    I8,
    U16,
    I16,
    U32,
    I32,
    F32,
    Bool,
    String,
    Array,
    U64,
    I64,
    F64,
}

impl ValueType {
    pub(super) fn from_id(id: u32) -> Option<Self> {
        use ValueType::*;
        [U8, I8, U16, I16, U32, I32, F32, Bool, String, Array, U64, I64, F64].get(id as usize).copied()
    }

    /// The size of a scalar; for a string or an array, of the fields that come before its contents.
    pub(super) fn min_bytes(self) -> usize {
        match self {
            Self::U8 | Self::I8 | Self::Bool => 1,
            Self::U16 | Self::I16 => 2,
            Self::U32 | Self::I32 | Self::F32 => 4,
            Self::U64 | Self::I64 | Self::F64 | Self::String => 8,
            Self::Array => 12,
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Value {
    /// Any integer, with the width it is stored in.
    Int(i128, ValueType),
    Float(f64, ValueType),
    Bool(bool),
    String(String),
    Array(Array),
}

impl Value {
    /// Decodes a scalar, or a string's contents.
    pub(super) fn decode(kind: ValueType, bytes: &[u8]) -> Self {
        let bits = || bytes.iter().rev().fold(0u64, |bits, &byte| bits << 8 | u64::from(byte));
        match kind {
            ValueType::U8 | ValueType::U16 | ValueType::U32 | ValueType::U64 => {
                Self::Int(bits().into(), kind)
            }
            ValueType::I8 | ValueType::I16 | ValueType::I32 | ValueType::I64 => {
                let unused = 64 - 8 * bytes.len();
                Self::Int((((bits() << unused) as i64) >> unused).into(), kind)
            }
            ValueType::F32 => Self::Float(f32::from_bits(bits() as u32).into(), kind),
            ValueType::F64 => Self::Float(f64::from_bits(bits()), kind),
            ValueType::Bool => Self::Bool(bits() != 0),
            ValueType::String | ValueType::Array => Self::String(String::from_utf8_lossy(bytes).into_owned()),
        }
    }
}

impl From<u32> for Value {
    fn from(value: u32) -> Self {
        Self::Int(value.into(), ValueType::U32)
    }
}

impl From<f32> for Value {
    fn from(value: f32) -> Self {
        Self::Float(value.into(), ValueType::F32)
    }
}

impl From<bool> for Value {
    fn from(value: bool) -> Self {
        Self::Bool(value)
    }
}

impl From<&str> for Value {
    fn from(value: &str) -> Self {
        Self::String(value.into())
    }
}

impl From<Array> for Value {
    fn from(value: Array) -> Self {
        Self::Array(value)
    }
}

/// A list in one buffer, so that a vocabulary takes no more memory than it does in the file.
#[derive(Clone, Debug, PartialEq)]
pub struct Array {
    pub(super) kind: ValueType,
    pub(super) bytes: Vec<u8>,
    /// Where each string ends. Empty for scalars.
    pub(super) ends: Vec<u32>,
}

impl Array {
    pub fn of_strings<S: AsRef<[u8]>>(strings: impl IntoIterator<Item = S>) -> Self {
        let mut array = Self { kind: ValueType::String, bytes: Vec::new(), ends: Vec::new() };
        strings.into_iter().for_each(|string| array.push_string(string.as_ref()));
        array
    }

    pub fn of_i32(values: impl IntoIterator<Item = i32>) -> Self {
        let bytes = values.into_iter().flat_map(i32::to_le_bytes).collect();
        Self { kind: ValueType::I32, bytes, ends: Vec::new() }
    }

    pub fn of_bytes(bytes: Vec<u8>) -> Self {
        Self { kind: ValueType::U8, bytes, ends: Vec::new() }
    }

    pub fn of_bools(values: impl IntoIterator<Item = bool>) -> Self {
        Self { kind: ValueType::Bool, bytes: values.into_iter().map(u8::from).collect(), ends: Vec::new() }
    }

    pub fn of_f32(values: impl IntoIterator<Item = f32>) -> Self {
        Self { kind: ValueType::F32, ..Self::of_i32(values.into_iter().map(|value| value.to_bits() as i32)) }
    }

    pub(crate) fn push_string(&mut self, string: &[u8]) {
        self.bytes.extend_from_slice(string);
        self.ends.push(self.bytes.len() as u32);
    }

    pub fn kind(&self) -> ValueType {
        self.kind
    }

    pub fn len(&self) -> usize {
        if self.kind == ValueType::String {
            self.ends.len()
        } else {
            self.bytes.len() / self.kind.min_bytes()
        }
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// All the items' bytes, end to end.
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// One item's bytes. Strings in a vocabulary need not be UTF-8.
    pub fn item(&self, index: usize) -> &[u8] {
        if self.kind == ValueType::String {
            let start = index.checked_sub(1).map_or(0, |previous| self.ends[previous]);
            &self.bytes[start as usize..self.ends[index] as usize]
        } else {
            &self.bytes[index * self.kind.min_bytes()..][..self.kind.min_bytes()]
        }
    }

    pub fn items(&self) -> impl ExactSizeIterator<Item = &[u8]> {
        (0..self.len()).map(|index| self.item(index))
    }

    pub fn values(&self) -> impl Iterator<Item = Value> {
        self.items().map(|item| Value::decode(self.kind, item))
    }
}

/// Key-value pairs. A getter gives `None` for a missing key and an error for a value of the wrong type.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Metadata(pub BTreeMap<String, Value>);

impl Metadata {
    pub fn set(&mut self, key: &str, value: impl Into<Value>) {
        self.0.insert(key.into(), value.into());
    }

    fn get<'a, T>(
        &'a self,
        key: &str,
        expected: &str,
        read: impl Fn(&'a Value) -> Option<T>,
    ) -> Result<Option<T>> {
        let wrong = || error!(CorruptModel, "metadata {key} should be {expected}");
        self.0.get(key).map(|value| read(value).ok_or_else(wrong)).transpose()
    }

    pub fn int(&self, key: &str) -> Result<Option<usize>> {
        self.get(key, "a whole number from 0 to 2^32", |value| match value {
            Value::Int(int, _) => u32::try_from(*int).ok().map(|int| int as usize),
            _ => None,
        })
    }

    pub fn float(&self, key: &str) -> Result<Option<f32>> {
        self.get(key, "a finite number", |value| match value {
            Value::Float(float, _) => Some(*float as f32).filter(|float| float.is_finite()),
            Value::Int(int, _) => Some(*int as f32),
            _ => None,
        })
    }

    pub fn bool(&self, key: &str) -> Result<Option<bool>> {
        self.get(key, "true or false", |value| if let Value::Bool(flag) = value { Some(*flag) } else { None })
    }

    pub fn string(&self, key: &str) -> Result<Option<&str>> {
        self.get(
            key,
            "a string",
            |value| if let Value::String(text) = value { Some(&text[..]) } else { None },
        )
    }

    pub fn array(&self, key: &str, kind: ValueType) -> Result<Option<&Array>> {
        self.get(key, &alloc::format!("a list of {kind:?}"), |value| match value {
            Value::Array(array) if array.kind == kind => Some(array),
            _ => None,
        })
    }

    /// Reads a key that must be there, with one of the getters.
    pub fn require<'a, T>(
        &'a self,
        key: &str,
        get: impl Fn(&'a Self, &str) -> Result<Option<T>>,
    ) -> Result<T> {
        get(self, key)?.ok_or_else(|| error!(CorruptModel, "metadata {key} is missing"))
    }
}
