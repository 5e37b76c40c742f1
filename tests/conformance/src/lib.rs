//! Runs small plans on the reference and on every instruction set, and compares the results.
//!
//! It is a library so that the same checks run natively, under an emulator, as wasm in a browser, and on a GPU.

pub mod attention;
pub mod experts;
pub mod harness;
pub mod products;
pub mod rows;
pub mod states;

use harness::{Checked, Subject, processors};

/// One list makes both the report's checks and the native tests, so neither can miss one.
macro_rules! checks {
    ($($module:ident::$check:ident),+) => {
        /// Each gives how many outputs it compared.
        const CHECKS: &[fn(&[Subject]) -> Checked] = &[$($module::$check),+];

        $(
            #[test]
            fn $check() {
                assert!($module::$check(&processors()).unwrap() > 0);
            }
        )+
    };
}

checks!(
    products::exact_activations,
    products::extreme_codes,
    products::rounded_activations,
    rows::embeddings,
    rows::row_operations,
    states::convolutions,
    states::recurrences,
    experts::mixtures,
    attention::attention,
    attention::quantised_caches,
    attention::whole_models
);

/// Runs every check, and gives a line that starts with "ok" or "failed".
pub fn report() -> String {
    let subjects = processors();
    let names = subjects.iter().map(|subject| &subject.name[..]).collect::<Vec<_>>().join(" ");
    match CHECKS.iter().map(|check| check(&subjects)).sum::<Checked>() {
        Ok(outputs) => format!("ok: {outputs} outputs on {names}"),
        Err(failure) => format!("failed: {failure}"),
    }
}

/// Gives the address of the report, which ends with a zero byte.
#[cfg(target_arch = "wasm32")]
#[expect(unsafe_code, reason = "an export needs a fixed name")]
#[unsafe(no_mangle)]
pub extern "C" fn run_checks() -> *const u8 {
    (report() + "\0").leak().as_ptr()
}
