//! Checks that shaders pass naga's validation, and translate to SPIR-V, MSL and HLSL.

use naga::{
    back::{hlsl, msl, spv},
    front::wgsl,
    valid::{Capabilities, ValidationFlags, Validator},
};

pub fn translate_all(shaders: &[String]) {
    assert!(!shaders.is_empty());
    for source in shaders {
        let module =
            wgsl::parse_str(source).unwrap_or_else(|error| panic!("{}", error.emit_to_string(source)));
        let mut allowed = Capabilities::default();
        allowed.set(Capabilities::SUBGROUP, source.contains("subgroupShuffleXor"));
        let info = Validator::new(ValidationFlags::all(), allowed).validate(&module).unwrap();

        spv::write_vec(&module, &info, &spv::Options { lang_version: (1, 3), ..Default::default() }, None)
            .unwrap();
        let options = msl::Options { lang_version: (2, 3), ..Default::default() };
        let (_, metal) = msl::write_string(&module, &info, &options, &Default::default()).unwrap();
        assert!(matches!(metal.entry_point_names[..], [Ok(_)]), "{:?}", metal.entry_point_names);
        let options = hlsl::Options { shader_model: hlsl::ShaderModel::V6_4, ..Default::default() };
        let dx12 = hlsl::Writer::new(String::new(), &options, &Default::default())
            .write(&module, &info, None)
            .unwrap();
        assert!(matches!(dx12.entry_point_names[..], [Ok(_)]), "{:?}", dx12.entry_point_names);
    }
}
