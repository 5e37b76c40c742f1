//! Turns a publisher's list of releases into a signed manifest. `js/updates/manifest.ts` reads it.

use std::path::Path;

use minnow_engine::{
    Result, bail, ensure, error,
    gguf::{Header, merge_shards, read_header, shard_names},
    lora::is_adapter,
};
use minnow_native::{
    Progress,
    files::{AtomicFile, hex, read_json, read_text},
    inspect::estimate,
    system::{self, MappedFile},
};
use minnow_runtime::{Fields, LoadOptions, hub::escape_path};
use serde_json::{Map, Value, json};
use sha2::{Digest, Sha256};

use crate::publish::keys::SigningKey;

const VERSION: u64 = 1;
/// Domain separation: it precedes the payload in what is signed, so that no other message under the key passes for
/// a manifest.
const SIGNATURE_CONTEXT: &str = "minnow-manifest-v1\n";
/// The largest whole number that JavaScript holds exactly.
const MAX_SEQUENCE: u64 = (1 << 53) - 1;
const DAY_MS: u64 = 24 * 3600 * 1000;

fn name<'a>(fields: &mut Fields<'a>, field: &'static str) -> Result<&'a str> {
    let text = fields.text(field)?.filter(|text| !text.is_empty());
    text.ok_or_else(|| error!(InvalidArgument, "{field} is missing"))
}

struct Site<'a> {
    folder: &'a Path,
    /// Empty, or ending in a slash.
    base_url: String,
    progress: Progress<'a>,
}

impl Site<'_> {
    /// Returns a GGUF file's entry in the manifest (its URL, SHA-256 and size), and its header.
    fn describe_file(&mut self, path: &str) -> Result<(Value, Header)> {
        ensure!(
            !path.starts_with('/') && !path.contains(['\\', ':']),
            InvalidArgument,
            "\"{path}\" must be a relative path with forward slashes, since it is also the file's URL"
        );
        let file = MappedFile::open(&self.folder.join(path))?;
        let header = read_header(file.bytes()).map_err(|error| error.within(path))?;
        let mut digest = Sha256::new();
        let mut done = 0;
        let bytes = file.bytes().len() as u64;
        for piece in file.bytes().chunks(8 << 20) {
            digest.update(piece);
            file.release(done..done + piece.len());
            done += piece.len();
            (self.progress)(&format!("Hashing {path}"), done as u64, bytes);
        }
        let url = format!("{}{}", self.base_url, escape_path(path));
        Ok((json!({ "url": url, "sha256": hex(&digest.finalize()), "bytes": bytes }), header))
    }

    fn release(&mut self, plan: &Value) -> Result<Value> {
        let mut fields = Fields::new(plan, "a release", "field")?;
        let version = name(&mut fields, "version")?;
        let model = name(&mut fields, "model")?;
        let is_percentage = |share: &f64| (0.0..=100.0).contains(share);
        let rollout = fields.read("rollout", "a percentage", |value| value.as_f64().filter(is_percentage))?;
        let template = fields.text("chatTemplate")?;
        let named = fields.read("adapters", "an object of names and paths", |value| {
            let entries = value.as_object()?.iter();
            entries.map(|(name, path)| Some((name, path.as_str()?))).collect::<Option<Vec<_>>>()
        })?;
        fields.finish()?;

        // What no device could load is refused here, where the publisher sees it.
        let template = template.map(|path| read_text(&self.folder.join(path))).transpose()?;
        LoadOptions::from_json(&json!({ "chatTemplate": template }))?;
        let (shards, headers): (Vec<_>, _) =
            shard_names(model).iter().map(|path| self.describe_file(path)).collect::<Result<_>>()?;
        estimate(&merge_shards(headers)?, &LoadOptions::default()).map_err(|error| error.within(model))?;
        let mut adapters = Map::new();
        for (name, path) in named.into_iter().flatten() {
            let (file, header) = self.describe_file(path)?;
            ensure!(is_adapter(&header), InvalidArgument, "{path} is not an adapter");
            adapters.insert(name.clone(), file);
        }
        Ok(json!({
            "version": version,
            "rollout": rollout.unwrap_or(100.0),
            "shards": shards,
            "chatTemplate": template,
            "adapters": adapters,
        }))
    }
}

/// What must not change under one version: its digests and its chat template, but not its URLs or its rollout.
fn contents(release: &Value) -> impl PartialEq {
    let shards: Vec<_> = items(&release["shards"]).map(|file| &file["sha256"]).collect();
    let adapters = release["adapters"].as_object().into_iter().flatten();
    let adapters: Map<_, _> = adapters.map(|(name, file)| (name.clone(), file["sha256"].clone())).collect();
    (shards, adapters, &release["chatTemplate"])
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

/// The payload of the manifest that is about to be replaced, or null.
fn previous_payload(target: &Path) -> Result<Value> {
    if !target.is_file() {
        return Ok(Value::Null);
    }
    let envelope = read_json(target).unwrap_or_default();
    let payload = envelope["payload"].as_str().and_then(|text| serde_json::from_str(text).ok());
    payload.ok_or_else(|| error!(InvalidArgument, "{} exists, and is not a manifest", target.display()))
}

fn payload(plan: &Value, folder: &Path, previous: &Value, now_ms: u64, progress: Progress) -> Result<Value> {
    let mut fields = Fields::new(plan, "the file", "field")?;
    let channel = name(&mut fields, "name")?;
    let is_web = |url: &&str| {
        (url.starts_with("https://") || url.starts_with("http://")) && !url.contains(['?', '#', ' '])
    };
    let base_url =
        fields.read("baseUrl", "a folder's http: or https: URL", |url| url.as_str().filter(is_web))?;
    let days = fields.whole("validDays", 1..=36_500)?;
    let revoked = fields.read("revoked", "a list of versions, as strings", |list| {
        list.as_array().filter(|versions| versions.iter().all(Value::is_string))
    })?;
    let planned = fields.read("releases", "a list", Value::as_array)?;
    let revoked = revoked.cloned();
    fields.finish()?;

    let base_url = base_url.map(|url| format!("{}/", url.trim_end_matches('/'))).unwrap_or_default();
    let mut site = Site { folder, base_url, progress };
    let mut releases = Vec::<Value>::new();
    for (index, plan) in planned.into_iter().flatten().enumerate() {
        let release = site.release(plan).map_err(|error| error.within(&format!("releases[{index}]")))?;
        let version = &release["version"];
        let has_version = |other: &&Value| other["version"] == *version;
        ensure!(
            !releases.iter().any(|other| has_version(&other)),
            InvalidArgument,
            "{version} is listed twice"
        );
        let is_revoked = revoked.iter().flatten().any(|other| other == version);
        ensure!(!is_revoked, InvalidArgument, "{version} is both listed and revoked");
        if items(&previous["releases"])
            .find(has_version)
            .is_some_and(|old| contents(old) != contents(&release))
        {
            bail!(InvalidArgument, "{version} was signed with other files; give these a new version");
        }
        releases.push(release);
    }
    let only_revokes = releases.is_empty() && revoked.as_ref().is_some_and(|list| !list.is_empty());
    ensure!(
        only_revokes || releases.last().is_some_and(|release| release["rollout"] == 100.0),
        InvalidArgument,
        "releases must end with one whose rollout is 100, so that every device has one"
    );
    Ok(json!({
        "name": channel,
        "expiresAt": days.map(|days| now_ms + days as u64 * DAY_MS),
        "releases": releases,
        "revoked": revoked.unwrap_or_default(),
    }))
}

/// Writes the manifest, and gives its payload. The default `sequence` is the time in seconds.
pub fn sign(
    plan: &Path,
    target: &Path,
    keys: &[SigningKey],
    sequence: Option<u64>,
    progress: Progress,
) -> Result<Value> {
    let now_ms = system::now_ms() as u64;
    let previous = previous_payload(target)?;
    let mut output = AtomicFile::create(target)?;
    let least = previous["sequence"].as_u64().map_or(0, |sequence| sequence.saturating_add(1));
    let sequence = sequence.unwrap_or(least.max(now_ms / 1000));
    ensure!(
        (least..=MAX_SEQUENCE).contains(&sequence),
        InvalidArgument,
        "the sequence must be from {least} to {MAX_SEQUENCE}, or devices would refuse the manifest"
    );
    let folder = plan.parent().unwrap_or(Path::new(""));
    let mut payload = payload(&read_json(plan)?, folder, &previous, now_ms, progress)
        .map_err(|error| error.within(&plan.to_string_lossy()))?;
    payload["sequence"] = sequence.into();
    let message = format!("{SIGNATURE_CONTEXT}{payload}");
    let sign =
        |key: &SigningKey| json!({ "key": key.public_hex(), "signature": key.sign_hex(message.as_bytes()) });
    let signatures: Vec<_> = keys.iter().map(sign).collect();
    let envelope = json!({ "version": VERSION, "payload": payload.to_string(), "signatures": signatures });
    output.write(format!("{envelope:#}\n").as_bytes())?;
    output.finish().map(|()| payload)
}
