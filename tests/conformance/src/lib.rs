//! Runs small plans on the reference and on every instruction set, and compares the results.
//!
//! It is a library so that the same checks run natively, under an emulator, and as wasm in a browser.

mod attention;
mod harness;
mod products;
mod rows;

use minnow_cpu::Isa;

pub use harness::Checked;

/// One list makes both the report's checks and the native tests, so neither can miss one.
macro_rules! checks {
    ($($module:ident::$check:ident),+) => {
        /// Each gives how many outputs it compared.
        const CHECKS: &[fn() -> Checked] = &[$($module::$check),+];

        $(
            #[test]
            fn $check() {
                assert!($module::$check().unwrap() > 0);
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
    attention::attention,
    attention::whole_models
);

/// Runs every check, and gives a line that starts with "ok" or "failed".
pub fn report() -> String {
    let names = Isa::available().into_iter().map(Isa::name).collect::<Vec<_>>().join(" ");
    match CHECKS.iter().map(|check| check()).sum::<Checked>() {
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
