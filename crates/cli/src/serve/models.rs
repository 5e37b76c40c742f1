//! Names the server's models, and loads each with the flags that apply to it.

use minnow_engine::{Result, arch, ensure};
use minnow_native::{Progress, open::ModelFiles};
use minnow_runtime::{openai::ModelKind, urls::without_secrets};

use super::served_model::ServedModel;
use crate::{
    args::{LoadArgs, Serve},
    load::ModelLoader,
};

/// Clients see only the file's name, with no folder or URL query.
fn default_name(source: &str) -> String {
    let path = &without_secrets(source)[..];
    let name = if path.starts_with("hf:") { path } else { path.rsplit(['/', '\\']).next().unwrap_or(path) };
    name.trim_end_matches(".gguf").into()
}

fn ensure_one_each(flag: &str, given: usize, models: usize) -> Result<()> {
    ensure!(
        given == 0 || given == models,
        InvalidArgument,
        "give {flag} once for each model, in order: there are {models}, and it has {given}"
    );
    Ok(())
}

fn names(args: &Serve) -> Result<Vec<String>> {
    ensure_one_each("--name", args.name.len(), args.models.len())?;
    let defaults = || args.models.iter().map(|source| default_name(source)).collect();
    let names: Vec<_> = if args.name.is_empty() { defaults() } else { args.name.clone() };
    for (index, name) in names.iter().enumerate() {
        let is_new = !names[..index].contains(name);
        ensure!(is_new, InvalidArgument, "two models are named \"{name}\"; give each its own --name");
    }
    Ok(names)
}

fn find_all(args: &Serve, progress: Progress) -> Result<Vec<(ModelFiles, ModelKind)>> {
    // A lone model's shards may each have a flag, as in the other commands.
    let digests = if args.models.len() == 1 { vec![args.sha256.concat()] } else { args.sha256.clone() };
    ensure_one_each("--sha256", digests.len(), args.models.len())?;
    let find = |(index, source): (usize, &String)| {
        let files =
            ModelFiles::find_verified(source, digests.get(index).map_or(&[], Vec::as_slice), progress)?;
        let spec = arch::describe(&files.header()?).map_err(|error| error.within(files.name()))?;
        let kind = ModelKind::of_spec(&spec);
        Ok((files, kind))
    };
    args.models.iter().enumerate().map(find).collect()
}

/// A draft model, a projector, a template and adapters are made for one model, so they go to the first chat model. `--context` goes
/// to all of its kind, and not to an embedding model beside them, whose longest context is often far shorter.
pub fn open_all(args: &Serve, progress: Progress) -> Result<Vec<ServedModel>> {
    let names = names(args)?;
    let max_concurrent = Some(args.max_concurrent);
    let main_loader = ModelLoader::new(&args.load, max_concurrent, &args.adapter, progress)?;
    let found = find_all(args, progress)?;
    let main = found.iter().position(|(_, kind)| *kind == ModelKind::Chat).unwrap_or(0);
    let threads = main_loader.spawn_threads();
    let open = |(index, ((files, kind), name)): (usize, (&(ModelFiles, ModelKind), String))| {
        let model = if index == main {
            main_loader.open(files, &threads)?
        } else {
            let context = args.load.context.filter(|_| *kind == found[main].1);
            let load = LoadArgs {
                context,
                chat_template: None,
                draft: None,
                projector: None,
                device: args.load.device.clone(),
            };
            ModelLoader::new(&load, max_concurrent, &[], progress)?.open(files, &threads)?
        };
        Ok(ServedModel::new(model, name))
    };
    found.iter().zip(names).enumerate().map(open).collect()
}
