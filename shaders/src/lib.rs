//! Embeds and composes the WGSL files.
//!
//! A shader is some constants and some files. Formats are constants. Sizes are fields of the uniform `shape`, so
//! that a model needs few pipelines, and a small one can check them. The files are WGSL with two additions:
//!
//! - Lines between `// each NAME` and `// end` are repeated, with `$` as 0, 1, ….
//! - `@binding(#)` gets the next number.

use std::{
    fmt::{Display, Write},
    mem,
};

macro_rules! files {
    ($($name:ident = $file:literal,)+) => {
        $(pub const $name: &str = include_str!(concat!("../", $file, ".wgsl"));)+

    };
}

files! {
    ACTIVATION = "activation",
    ADAPT = "adapt",
    ATTENTION = "attention",
    BATCH = "batch",
    BLEND = "blend",
    CACHE = "cache",
    CACHE_F16 = "cache_f16",
    CACHE_QUANT = "cache_quant",
    CONTEST = "contest",
    CONVOLVE = "convolve",
    DRAW = "draw",
    ELEMENTWISE = "elementwise",
    EMBED = "embed",
    FLOAT = "float",
    KEEP = "keep",
    MATMUL = "matmul",
    MATVEC = "matvec",
    MERGE = "merge",
    NO_SUBGROUPS = "no_subgroups",
    NORM = "norm",
    NUMBERS = "numbers",
    PRODUCT = "product",
    QUANT = "quant",
    RECUR = "recur",
    REDUCE = "reduce",
    ROTATE_STORE = "rotate_store",
    ROUTE = "route",
    RUNS = "runs",
    SHORTLIST = "shortlist",
    SUBGROUPS = "subgroups",
    TILE_FLOAT = "tile_float",
    TILE_INT8 = "tile_int8",
    VECTORS = "vectors",
    WEIGHTS = "weights",
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    Uniform,
    Read,
    Write,
}

#[derive(Clone, Debug, Default)]
pub struct Shader {
    text: String,
    repeats: Vec<(&'static str, usize)>,
    bindings: Vec<(String, Access)>,
    fields: String,
    shape: Vec<u32>,
}

impl Shader {
    /// Declares `shape`, and gives its contents.
    pub fn finish(&mut self) -> Vec<u32> {
        let fields = mem::take(&mut self.fields);
        self.line(format_args!("struct Shape {{ {fields}}}")).bind("var<uniform> shape: Shape;");
        mem::take(&mut self.shape)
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

    /// Adds a field to `shape`.
    pub fn size(&mut self, name: impl Display, value: usize) -> &mut Self {
        self.field(format_args!("{name}: u32"), value as u32)
    }

    pub fn float(&mut self, name: impl Display, value: f32) -> &mut Self {
        self.field(format_args!("{name}: f32"), value.to_bits())
    }

    fn field(&mut self, declaration: impl Display, bits: u32) -> &mut Self {
        self.fields += &format!("{declaration}, ");
        self.shape.push(bits);
        self
    }

    /// Sets how often the sections of this name appear in files that are included later. By default, never.
    pub fn repeat(&mut self, name: &'static str, times: usize) -> &mut Self {
        self.repeats.push((name, times));
        self
    }

    pub fn include(&mut self, file: &str) -> &mut Self {
        let mut lines = file.lines();
        while let Some(line) = lines.next() {
            if let Some(name) = line.trim().strip_prefix("// each ") {
                let section: Vec<_> = lines.by_ref().take_while(|line| line.trim() != "// end").collect();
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

    /// Includes a whole file with `$` as `index`.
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
