//! Embeds the WGSL files, and composes shaders from them.
//!
//! A shader is a few constants followed by several files. What changes its code, such as a tensor type, is a
//! constant. Tensor sizes are fields of the `params` uniform. So a model needs few pipelines, and a small
//! check can run those same pipelines. The files are WGSL with a small preprocessor, whose sections nest:
//!
//! - Lines between `#repeat NAME` and `#end` are repeated, with `$NAME` replaced by 0, 1, …. That gives named
//!   accumulators, which stay in registers where an indexed array might not.
//! - Lines between `#if NAME` and `#else` or `#end` are kept only if the name is enabled.
//! - `@binding(#)` gets the next binding number.
//!
//! Each binding's comment gives its shape, outermost dimension first. A "row" is one token of the batch, or
//! in the matmul files one row of a matrix. A grid's dimensions count workgroups, and divisions in them round
//! up.

mod files;

use std::{
    fmt::{Display, Write},
    mem,
};

pub use files::*;

/// How a shader uses a binding.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    Uniform,
    Read,
    Write,
}

/// What a shader is composed from. Equal values give the same source, so most are never composed.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Shader {
    /// Directives and constants.
    head: String,
    /// The declarations of the fields of `params`.
    fields: String,
    /// Their values, as bits.
    params: Vec<u32>,
    repeats: Vec<(&'static str, usize)>,
    files: Vec<&'static str>,
}

/// A composed shader.
#[derive(Default)]
pub struct Source {
    pub text: String,
    /// The variables to bind, in the order of their numbers.
    pub bindings: Vec<(String, Access)>,
}

impl Shader {
    /// Removes the contents of the `params` uniform, so that shaders which differ only in those are equal.
    pub fn take_params(&mut self) -> Vec<u32> {
        mem::take(&mut self.params)
    }

    pub fn line(&mut self, line: impl Display) -> &mut Self {
        // Writing to a string cannot fail.
        let _ = writeln!(self.head, "{line}");
        self
    }

    pub fn constant(&mut self, name: &str, value: usize) -> &mut Self {
        self.line(format_args!("const {name} = {value}u;"))
    }

    pub fn flag(&mut self, name: &str, value: bool) -> &mut Self {
        self.line(format_args!("const {name} = {value};"))
    }

    /// Adds a field to `params`.
    pub fn param_u32(&mut self, name: impl Display, value: usize) -> &mut Self {
        self.param(&name, "u32", value as u32)
    }

    pub fn param_f32(&mut self, name: impl Display, value: f32) -> &mut Self {
        self.param(&name, "f32", value.to_bits())
    }

    fn param(&mut self, name: &dyn Display, kind: &str, bits: u32) -> &mut Self {
        let _ = write!(self.fields, "{name}: {kind}, ");
        self.params.push(bits);
        self
    }

    /// Sets the count for `#repeat` sections of this name. The default is zero.
    pub fn repeat(&mut self, name: &'static str, times: usize) -> &mut Self {
        self.repeats.push((name, times));
        self
    }

    /// Keeps the `#if` sections of this name. By default, they are left out.
    pub fn enable(&mut self, name: &'static str) -> &mut Self {
        self.repeat(name, 1)
    }

    pub fn enable_if(&mut self, name: &'static str, condition: bool) -> &mut Self {
        self.repeat(name, condition.into())
    }

    /// Appends one of this crate's files.
    pub fn include(&mut self, file: &'static str) -> &mut Self {
        self.files.push(file);
        self
    }

    pub fn compose(&self) -> Source {
        let mut source = Source { text: self.head.clone(), bindings: Vec::new() };
        for file in &self.files {
            self.expand(file, &mut source);
        }
        source.push(&format!("struct Params {{ {}}}", self.fields));
        source.push("@group(0) @binding(#) var<uniform> params: Params;");
        source
    }

    fn expand(&self, text: &str, source: &mut Source) {
        let mut lines = text.lines();
        while let Some(line) = lines.next() {
            let Some(name) = section_name(line) else {
                source.push(line);
                continue;
            };
            let [section, otherwise] = read_section(&mut lines);
            let times = self.repeats.iter().find(|repeat| repeat.0 == name).map_or(0, |repeat| repeat.1);
            for index in 0..times {
                self.expand(&section.replace(&format!("${name}"), &index.to_string()), source);
            }
            if times == 0 {
                self.expand(&otherwise, source);
            }
        }
    }
}

fn section_name(line: &str) -> Option<&str> {
    line.strip_prefix("#repeat ").or_else(|| line.strip_prefix("#if "))
}

/// Takes the lines up to a section's `#end`. Returns those before its `#else`, and those after.
fn read_section<'a>(lines: &mut impl Iterator<Item = &'a str>) -> [String; 2] {
    let mut branches = [String::new(), String::new()];
    let mut branch = 0;
    let mut depth = 0;
    for line in lines {
        match line {
            "#end" if depth == 0 => break,
            "#else" if depth == 0 => branch = 1,
            _ => {
                depth += i32::from(section_name(line).is_some()) - i32::from(line == "#end");
                branches[branch].extend([line, "\n"]);
            }
        }
    }
    branches
}

impl Source {
    fn push(&mut self, line: &str) {
        let Some(declaration) = line.strip_prefix("@group(0) @binding(#) ") else {
            return self.text.extend([line, "\n"]);
        };
        let (space, rest) = declaration.split_once("> ").unwrap_or_default();
        let access = match space {
            "var<uniform" => Access::Uniform,
            "var<storage, read" => Access::Read,
            _ => Access::Write,
        };
        let _ = writeln!(self.text, "@group(0) @binding({}) {declaration}", self.bindings.len());
        self.bindings.push((rest.split(':').next().unwrap_or_default().into(), access));
    }
}
