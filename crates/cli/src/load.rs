//! Downloads and loads models as the flags say, for `run` and `serve`.

use minnow_engine::Result;
use minnow_native::{
    Progress,
    devices::{Pool, spawn_threads},
    files::read_text,
    open::ModelFiles,
    system,
};
use minnow_runtime::{LoadOptions, Model, hub::projector_source};
use serde_json::json;

use crate::args::{LoadArgs, ModelName};

/// Load flags that have been validated, with the files that they name.
pub struct ModelLoader {
    options: LoadOptions,
    draft: Option<ModelFiles>,
    adapters: Vec<ModelFiles>,
    projector: Option<ModelFiles>,
    locks_memory: bool,
}

impl ModelLoader {
    /// Each of `adapters` is the name and the file of a LoRA adapter.
    pub fn new(
        load: &LoadArgs,
        max_concurrent: Option<u32>,
        adapters: &[(String, String)],
        progress: Progress,
    ) -> Result<Self> {
        let draft = load.draft.as_ref().filter(|name| !["lookup", "none"].contains(&&name[..]));
        let options = load.device.options(json!({
            "contextLength": load.context,
            "chatTemplate": load.chat_template.as_deref().map(read_text).transpose()?,
            "maxConcurrent": max_concurrent,
            "draft": load.draft.as_deref().map(|name| match name {
                "none" => json!(false),
                "lookup" => json!(name),
                _ => json!("model"),
            }),
            "adapters": Vec::from_iter(adapters.iter().map(|(name, _)| name)),
        }))?;
        let draft = draft.map(|name| ModelFiles::find(name, progress)).transpose()?;
        let adapters =
            adapters.iter().map(|(_, file)| ModelFiles::find(file, progress)).collect::<Result<_>>()?;
        let find_projector = |name: &String| ModelFiles::find(&projector_source(name)?, progress);
        let projector = load.projector.as_ref().map(find_projector).transpose()?;
        Ok(Self { options, draft, adapters, projector, locks_memory: load.device.mlock })
    }

    pub fn spawn_threads(&self) -> Pool {
        spawn_threads(&self.options)
    }

    pub fn open(&self, files: &ModelFiles, threads: &Pool) -> Result<Model> {
        let model = files.open_on(
            &self.options,
            self.draft.as_ref(),
            &self.adapters,
            self.projector.as_ref(),
            threads,
        )?;
        model.loaded.placement.fallback_reason.iter().for_each(|reason| eprintln!("minnow: {reason}"));
        if self.locks_memory {
            system::lock_memory()?;
        }
        Ok(model)
    }
}

/// Loads a model that has the process to itself.
pub fn open_model(
    name: &ModelName,
    load: &LoadArgs,
    max_concurrent: Option<u32>,
    adapters: &[(String, String)],
    progress: Progress,
) -> Result<Model> {
    let loader = ModelLoader::new(load, max_concurrent, adapters, progress)?;
    loader.open(&name.find(progress)?, &loader.spawn_threads())
}
