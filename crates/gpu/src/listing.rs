//! Composes every shader that a plan could run, with no device, for tools that study them.

use std::rc::Rc;

use minnow_engine::{Result, plan::Plan};

use crate::{Features, candidates::Target, cases::Case, kernels::Kernel, tuner::general_program};

/// WebGPU's default limit.
const BINDING_BYTES: u64 = 128 << 20;

/// The name and the WGSL of each candidate of each kernel, on a device with every feature.
pub fn shader_sources(plan: &Plan) -> Result<Vec<(String, String)>> {
    let target = Target {
        features: Features::ALL,
        binding_bytes: BINDING_BYTES,
        slice_bytes: BINDING_BYTES,
        tuning: Rc::default(),
        forced: None,
    };
    let mut sources: Vec<(String, String)> = Vec::new();
    let mut add = |kernel: &Kernel| {
        let text = kernel.shader.compose().text;
        if sources.iter().all(|(_, known)| *known != text) {
            sources.push((kernel.shader_name.clone(), text));
        }
    };
    let program = general_program(plan, &target)?;
    for (problem, _) in &program.problems {
        let case = Case::for_timing(*problem);
        for candidate in problem.candidates(target.features) {
            let program = case.program(&target, candidate, problem.lanes()[0])?;
            case.kernels(&program).filter(|kernel| kernel.problem.is_some()).for_each(&mut add);
        }
    }
    program.kernels().filter(|kernel| kernel.problem.is_none()).for_each(add);
    Ok(sources)
}
