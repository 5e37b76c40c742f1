//! Embeds the WGSL files, and composes shaders from them.
//!
//! A shader is a few constants followed by several files. What changes its code, such as a tensor type, is a
//! constant. Tensor sizes are fields of the `params` uniform. So a model needs few pipelines, and a miniature
//! of it can test those same pipelines. The files are WGSL with a small preprocessor:
//!
//! - Lines between `#repeat NAME` and `#end` are repeated, with `$` replaced by 0, 1, ….
//! - Lines between `#if NAME` and `#end` are kept only if the name is enabled. Sections do not nest.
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

/// A shader's source and bindings, as they are being composed.
#[derive(Clone, Debug, Default)]
pub struct Shader {
    text: String,
    repeats: Vec<(&'static str, usize)>,
    bindings: Vec<(String, Access)>,
    /// The declarations of the fields of `params`.
    fields: String,
    /// Their values, as bits.
    params: Vec<u32>,
}

impl Shader {
    /// Declares the `params` uniform, and returns its contents.
    pub fn finish(&mut self) -> Vec<u32> {
        let fields = mem::take(&mut self.fields);
        self.line(format_args!("struct Params {{ {fields}}}")).bind("var<uniform> params: Params;");
        mem::take(&mut self.params)
    }

    pub fn text(&self) -> &str {
        &self.text
    }

    /// The variables to bind, in the order of their numbers.
    pub fn bindings(&self) -> &[(String, Access)] {
        &self.bindings
    }

    pub fn line(&mut self, line: impl Display) -> &mut Self {
        // Writing to a string cannot fail.
        let _ = writeln!(self.text, "{line}");
        self
    }

    pub fn constant(&mut self, name: impl Display, value: usize) -> &mut Self {
        self.line(format_args!("const {name} = {value}u;"))
    }

    pub fn flag(&mut self, name: impl Display, value: bool) -> &mut Self {
        self.line(format_args!("const {name} = {value};"))
    }

    /// Adds a field to `params`.
    pub fn param_u32(&mut self, name: impl Display, value: usize) -> &mut Self {
        self.param(format_args!("{name}: u32"), value as u32)
    }

    pub fn param_f32(&mut self, name: impl Display, value: f32) -> &mut Self {
        self.param(format_args!("{name}: f32"), value.to_bits())
    }

    fn param(&mut self, declaration: impl Display, bits: u32) -> &mut Self {
        self.fields += &format!("{declaration}, ");
        self.params.push(bits);
        self
    }

    /// Sets the count for `#repeat` sections of this name, in files that are included later. The default is
    /// zero.
    pub fn repeat(&mut self, name: &'static str, times: usize) -> &mut Self {
        self.repeats.push((name, times));
        self
    }

    /// Includes the `#if` sections of this name in files that are included later. By default, they are left out.
    pub fn enable(&mut self, name: &'static str) -> &mut Self {
        self.repeat(name, 1)
    }

    pub fn enable_if(&mut self, name: &'static str, condition: bool) -> &mut Self {
        self.repeat(name, condition.into())
    }

    /// Appends one of this crate's files, and expands its directives.
    pub fn include(&mut self, file: &str) -> &mut Self {
        let mut lines = file.lines();
        while let Some(line) = lines.next() {
            if let Some(name) = line.strip_prefix("#repeat ").or_else(|| line.strip_prefix("#if ")) {
                let section: Vec<_> = lines.by_ref().take_while(|&line| line != "#end").collect();
                let times = self.repeats.iter().find(|repeat| repeat.0 == name).map_or(0, |repeat| repeat.1);
                for index in 0..times {
                    self.include_as(&section.join("\n"), index);
                }
            } else if let Some(declaration) = line.strip_prefix("@group(0) @binding(#) ") {
                self.bind(declaration);
            } else {
                self.line(line);
            }
        }
        self
    }

    /// Includes a whole file, with `$` replaced by `index`.
    pub fn include_as(&mut self, file: &str, index: usize) -> &mut Self {
        self.include(&file.replace('$', &index.to_string()))
    }

    fn bind(&mut self, declaration: &str) {
        let (space, rest) = declaration.split_once("> ").unwrap_or_default();
        let access = match space {
            "var<uniform" => Access::Uniform,
            "var<storage, read" => Access::Read,
            _ => Access::Write,
        };
        let number = self.bindings.len();
        self.line(format_args!("@group(0) @binding({number}) {declaration}"));
        self.bindings.push((rest.split(':').next().unwrap_or_default().into(), access));
    }
}
