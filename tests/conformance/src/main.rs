//! Prints the report, for running under an emulator.

fn main() -> std::process::ExitCode {
    let report = minnow_conformance::report();
    println!("{report}");
    u8::from(!report.starts_with("ok")).into()
}
