//! Resolves a model's name (a path, a URL or `hf:owner/repo`) to local GGUF shards, and loads them from memory maps.

use std::{fs, path::PathBuf};

use minnow_cpu::Pool;
use minnow_engine::{
    Error, ErrorCode, Result, bail, ensure,
    gguf::{Header, merge_shards, read_header, shard_names},
};
use minnow_runtime::{
    Devices, Host, LoadOptions, LoadedModel, Loader, Model, ProjectorLoader,
    hub::HubName,
    urls::{shard_urls, without_secrets},
};

use crate::{
    Progress,
    devices::{cpu_factory, devices, spawn_threads},
    download::{self, RemoteFile, hub::Repository, shard_digests},
    gpu,
    grammars::LocalCompiler,
    host::host,
    system::{MappedFile, now_ms},
};

fn is_url(name: &str) -> bool {
    ["http://", "https://"]
        .iter()
        .any(|scheme| name.get(..scheme.len()).is_some_and(|start| start.eq_ignore_ascii_case(scheme)))
}

/// A model's name with any credentials removed, so that it is safe to print.
pub fn display_name(name: &str) -> String {
    if is_url(name) { without_secrets(name) } else { name.into() }
}

/// The local files of a model or a LoRA adapter.
pub struct ModelFiles {
    /// The [`display_name`].
    name: String,
    /// The shards, in order.
    pub paths: Vec<PathBuf>,
    is_download: bool,
}

impl ModelFiles {
    /// Downloads the model if it is remote and not in the cache.
    pub fn find(name: &str, progress: Progress) -> Result<Self> {
        Self::find_verified(name, &[], progress)
    }

    /// Like [`find`](Self::find), and checks the files against `sha256`: empty, or one lower-case digest for each shard.
    pub fn find_verified(name: &str, sha256: &[String], progress: Progress) -> Result<Self> {
        let is_download = is_url(name) || name.starts_with("hf:");
        let paths = if let Some(hub_name) = HubName::parse(name)? {
            Repository::new(hub_name)?.fetch_model(sha256, progress)?
        } else if is_download {
            let urls = shard_urls(name);
            let shards = urls.iter().zip(shard_digests(sha256, urls.len())?);
            shards
                .map(|(url, digest)| RemoteFile::gguf(url, digest).fetch(progress))
                .collect::<Result<_>>()?
        } else {
            let names = shard_names(name);
            for (name, digest) in names.iter().zip(shard_digests(sha256, names.len())?) {
                digest.iter().try_for_each(|digest| digest.verify(name.as_ref(), name))?;
            }
            names.into_iter().map(PathBuf::from).collect()
        };
        Ok(Self { name: display_name(name), paths, is_download })
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// The path without its extension and shard suffix. `None` for a download, whose path in the cache is a hash.
    pub fn prefix(&self) -> Option<PathBuf> {
        let ending = if self.paths.len() > 1 { "-00001-of-00002.gguf" } else { ".gguf" };
        let is_gguf = self.name.to_ascii_lowercase().ends_with(".gguf");
        let end = self.name.len() - if is_gguf { ending.len() } else { 0 };
        (!self.is_download).then(|| self.name[..end].into())
    }

    /// Memory-maps every shard.
    pub fn map(&self) -> Result<Vec<MappedFile>> {
        self.paths.iter().map(|path| MappedFile::open(path)).collect()
    }

    /// Adds the model's name to `error`. Also deletes a corrupt download, so that the next attempt fetches it again.
    fn on_load_error(&self, error: Error) -> Error {
        if self.is_download && matches!(error.code, ErrorCode::NotGguf | ErrorCode::CorruptModel) {
            self.paths.iter().for_each(|path| download::remove(path));
        }
        error.within(&self.name)
    }

    pub fn bytes(&self) -> u64 {
        self.paths.iter().filter_map(|path| fs::metadata(path).ok()).map(|file| file.len()).sum()
    }

    pub fn header(&self) -> Result<Header> {
        let headers: Result<_> = self.map()?.iter().map(|file| read_header(file.bytes())).collect();
        headers.and_then(merge_shards).map_err(|error| self.on_load_error(error))
    }

    /// Loads the model alone, with no draft model, adapters or grammar compiler.
    pub fn load(&self, options: &LoadOptions) -> Result<LoadedModel> {
        self.load_with(&[], false, options, spawn_threads(options))
    }

    /// Loads the model ready to serve requests. `draft` is the draft model for speculative decoding, and `adapters`
    /// are the files of the LoRA adapters that `options` name.
    pub fn open(&self, options: &LoadOptions, draft: Option<&Self>, adapters: &[Self]) -> Result<Model> {
        self.open_on(options, draft, adapters, None, &spawn_threads(options))
    }

    /// Like [`open`](Self::open), with any projector, on an existing thread pool. Models that take turns share one, since with two the
    /// idle one's threads would spin on the busy one's cores.
    pub fn open_on(
        &self,
        options: &LoadOptions,
        draft: Option<&Self>,
        adapters: &[Self],
        projector: Option<&Self>,
        pool: &Pool,
    ) -> Result<Model> {
        let mut model = Model::new(
            self.load_with(adapters, projector.is_some(), options, pool.clone())?,
            options,
            now_ms,
        );
        model.compiler = Some(Box::<LocalCompiler>::default());
        if let Some(draft) = draft {
            model.use_draft(draft.load_with(
                &[],
                false,
                &options.for_draft(&model.loaded.placement),
                pool.clone(),
            )?)?;
        }
        if let Some(projector) = projector {
            projector
                .load_projector(&mut model, options, pool)
                .map_err(|error| projector.on_load_error(error))?;
        }
        Ok(model)
    }

    fn load_projector(&self, model: &mut Model, options: &LoadOptions, pool: &Pool) -> Result<()> {
        let files = self.map()?;
        let [file] = &files[..] else { bail!(InvalidArgument, "a projector must be one file") };
        let mut devices = Devices::cpu_only(cpu_factory(pool.clone()));
        if model.loaded.placement.gpu_layers > 0 {
            devices.gpu = gpu::open_untuned();
        }
        let mut loader =
            ProjectorLoader::new(file.bytes().len() as u64, &model.loaded, options.clone(), devices)?;
        loader.feed_slice(file.bytes(), |read| {
            file.release(read.offset as usize..read.offset as usize + read.bytes)
        })?;
        loader.finish(model)
    }

    fn load_with(
        &self,
        adapters: &[Self],
        has_projector: bool,
        options: &LoadOptions,
        pool: Pool,
    ) -> Result<LoadedModel> {
        let mut files = self.map()?;
        for adapter in adapters {
            ensure!(
                adapter.paths.len() == 1,
                InvalidArgument,
                "{}: an adapter must be one file",
                adapter.name
            );
            files.extend(adapter.map()?);
        }
        let shards: Vec<_> = files.iter().map(MappedFile::bytes).collect();
        let sizes = shards.iter().map(|shard| shard.len() as u64).collect();
        Loader::new(
            sizes,
            options.clone(),
            devices(self, options, pool)?,
            Host { has_projector, ..host(&self.paths) },
        )?
        .feed_slices(&shards, |read| {
            files[read.shard].release(read.offset as usize..read.offset as usize + read.bytes);
        })
        .map_err(|error| self.on_load_error(error))
    }
}
