//! The steps of a wasm build that follow the linker:
//!
//! - `xtask bind INPUT.wasm OUT_DIR NAME` writes `NAME.js`, `NAME.d.ts` and `NAME_bg.wasm`.
//! - `xtask split INPUT.wasm PRIMARY.wasm SECONDARY.wasm INDEX...` moves those functions to a second module.

mod split;

use std::{env, error::Error, fs};

use wasm_bindgen_cli_support::Bindgen;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

fn main() -> Result<()> {
    let args: Vec<String> = env::args().skip(1).collect();
    match &args.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["bind", input, folder, name] => {
            let mut bindgen = Bindgen::new();
            bindgen
                .input_path(input)
                .web(true)?
                .typescript(true)
                .omit_default_module_path(true)
                .out_name(name);
            Ok(bindgen.generate(folder)?)
        }
        ["split", input, primary_path, secondary_path, entries @ ..] => {
            let entries = entries.iter().map(|index| Ok(index.parse()?)).collect::<Result<Vec<usize>>>()?;
            let (primary, secondary) = split::split(&fs::read(input)?, &entries)?;
            fs::write(primary_path, primary)?;
            Ok(fs::write(secondary_path, secondary)?)
        }
        _ => Err("usage: see the top of crates/xtask/src/main.rs".into()),
    }
}
