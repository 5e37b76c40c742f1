//! Conformance tests for back ends: runs small plans on the scalar reference and on every instruction set,
//! and compares the results.
//!
//! It is a library so that the same checks run natively, under an emulator, as wasm in a browser, and on a
//! GPU.

pub mod attention;
pub mod harness;
pub mod matmul;
pub mod moe;
pub mod recurrent;
pub mod rowwise;

use harness::{CheckResult, TestBackend, cpu_backends};

/// One list makes both the report's checks and the native tests, so neither can miss one.
macro_rules! checks {
    ($($module:ident::$check:ident),+) => {
        /// Each returns how many outputs it compared.
        const CHECKS: &[fn(&[TestBackend]) -> CheckResult] = &[$($module::$check),+];

        $(
            #[test]
            fn $check() {
                assert!($module::$check(&cpu_backends()).unwrap() > 0);
            }
        )+
    };
}

checks!(
    matmul::exact_activations,
    matmul::extreme_codes,
    matmul::rounded_activations,
    rowwise::embeddings,
    rowwise::row_operations,
    recurrent::convolutions,
    recurrent::gated_delta_net,
    recurrent::selective_scans,
    recurrent::wkv7,
    moe::moe_layers,
    attention::attention,
    attention::long_batches,
    attention::quantised_kv_caches,
    attention::whole_models
);

/// Runs every check, and returns a line that starts with "ok" or "failed".
pub fn report() -> String {
    report_on(CHECKS, &cpu_backends())
}

fn report_on(checks: &[fn(&[TestBackend]) -> CheckResult], backends: &[TestBackend]) -> String {
    let names = backends.iter().map(|tested| &tested.name[..]).collect::<Vec<_>>().join(" ");
    match checks.iter().map(|check| check(backends)).sum::<CheckResult>() {
        Ok(outputs) => format!("ok: {outputs} outputs on {names}"),
        Err(failure) => format!("failed: {failure}"),
    }
}

/// Returns the address of the report, which ends with a zero byte.
#[cfg(target_arch = "wasm32")]
#[expect(unsafe_code, reason = "an export needs a fixed name")]
#[unsafe(no_mangle)]
pub extern "C" fn run_checks() -> *const u8 {
    (report() + "\0").leak().as_ptr()
}

/// A short form, for an emulator: the matmuls, on the instruction set that a model would use.
#[cfg(target_arch = "wasm32")]
#[expect(unsafe_code, reason = "an export needs a fixed name")]
#[unsafe(no_mangle)]
pub extern "C" fn run_matmul_checks() -> *const u8 {
    let checks = [matmul::exact_activations, matmul::extreme_codes];
    (report_on(&checks, &cpu_backends()[..1]) + "\0").leak().as_ptr()
}
