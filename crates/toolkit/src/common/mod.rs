//! What several tools share. Nothing here imports a tool.

#[cfg(feature = "linalg")]
pub mod backward;
pub mod corpus;
pub mod float;
#[cfg(feature = "linalg")]
pub mod linalg;
#[cfg(feature = "linalg")]
pub mod model_file;
pub mod overwrite;
pub mod quant_types;
#[cfg(feature = "linalg")]
pub mod segments;
