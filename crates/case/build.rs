//! Writes the tables, from the standard library's own mappings.

use std::{env, fs, path::Path};

fn table(map: fn(char) -> String) -> String {
    // Each is the first and the last character, the step between them, and what to add to each.
    let mut runs: Vec<[i32; 4]> = Vec::new();
    let mut expansions = Vec::new();
    for character in '\0'..=char::MAX {
        let code = character as i32;
        match Vec::from_iter(map(character).chars().map(|mapped| mapped as i32))[..] {
            [mapped] if mapped == code => {}
            [mapped] => match runs.last_mut() {
                Some([first, last, step, offset])
                    if *offset == mapped - code
                        && (code - *last == *step || (first == last && code - *last == 2)) =>
                {
                    (*step, *last) = (code - *last, code);
                }
                _ => runs.push([code, code, 1, mapped - code]),
            },
            ref several => expansions.push([code, several[0], several[1], *several.get(2).unwrap_or(&0)]),
        }
    }
    let run = |&[first, last, step, offset]: &[i32; 4]| {
        format!("Run {{ first: {first}, span: {}, step: {step}, offset: {offset} }},", last - first)
    };
    format!("Mapping {{ runs: &[{}], expansions: &{expansions:?} }}", String::from_iter(runs.iter().map(run)))
}

fn main() -> std::io::Result<()> {
    let lower = table(|character| character.to_lowercase().collect());
    let upper = table(|character| character.to_uppercase().collect());
    println!("cargo::rerun-if-changed=build.rs");
    let path = Path::new(&env::var_os("OUT_DIR").unwrap_or_default()).join("tables.rs");
    fs::write(path, format!("static LOWER: Mapping = {lower};\nstatic UPPER: Mapping = {upper};\n"))
}
