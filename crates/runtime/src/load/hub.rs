//! Resolves a Hugging Face Hub name, `hf:owner/repo[@revision][:QUANT or /file]`, to the URLs of its files.
//! The host does the fetching.

use minnow_engine::{Result, bail, ensure, error, gguf::shard_names};
use serde_json::Value;

use super::urls::without_secrets;

/// The hub's own address. `HF_ENDPOINT` names another.
pub const DEFAULT_ENDPOINT: &str = "https://huggingface.co";

/// The file name prefixes, or folder names, of the draft heads for speculative decoding that repositories
/// keep beside a model.
const DRAFT_HEADS: [&str; 3] = ["mtp", "eagle3", "dflash"];

/// The quantisation types to try, in order, when a name gives none and the repository has several.
const PREFERRED: &[&str] = &["Q4_K_M", "Q4_0", "Q8_0", "TQ2_0", "TQ1_0", "Q1_0", "F16", "BF16"];

/// In place of a quantisation type, this names a repository's projector. Its types are tried in this order.
const PROJECTOR: &str = "mmproj";
const PREFERRED_PROJECTORS: &[&str] = &["Q8_0", "F16", "BF16", "F32"];

/// Which of a repository's models a name selects.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Choice {
    Any,
    Quant(String),
    File(String),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HubName {
    pub repository: String,
    pub revision: String,
    pub choice: Choice,
}

/// The files of a repository at one commit.
#[derive(Clone)]
pub struct Listing {
    repository: String,
    files: Vec<HubFile>,
}

#[derive(Clone, Debug)]
pub struct HubFile {
    pub path: String,
    /// Pinned to the commit, so that all shards are of one upload.
    pub url: String,
    pub size: Option<u64>,
    /// Present for a file in Git LFS.
    pub sha256: Option<String>,
    /// The SHA-1 of the file as a Git blob. Present for a file that is not in Git LFS.
    pub blob_id: Option<String>,
}

impl HubName {
    /// Gives `None` for text that does not start with `hf:`.
    pub fn parse(text: &str) -> Result<Option<Self>> {
        let Some(name) = text.strip_prefix("hf:") else { return Ok(None) };
        let shown = without_secrets(text);
        let malformed =
            || error!(InvalidArgument, "\"{shown}\" should be hf:owner/repo[@revision][:QUANT or /file]");
        let (owner, rest) = name.split_once('/').ok_or_else(malformed)?;
        let (versioned, choice) = match rest.find([':', '/']).map(|at| rest.split_at(at)) {
            None => (rest, Choice::Any),
            Some((_, ":" | "/")) => return Err(malformed()),
            Some((repo, quant)) if quant.starts_with(':') => (repo, Choice::Quant(quant[1..].into())),
            Some((repo, file)) => (repo, Choice::File(file[1..].into())),
        };
        let (repo, revision) = versioned.split_once('@').unwrap_or((versioned, "main"));
        let is_word = |word: &str| {
            word.starts_with(|first: char| first.is_ascii_alphanumeric() || first == '_')
                && word.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
        };
        if ![owner, repo, revision].into_iter().all(is_word) || name.contains('?') {
            return Err(malformed());
        }
        Ok(Some(Self { repository: format!("{owner}/{repo}"), revision: revision.into(), choice }))
    }

    /// The name of the repository's projector, at the same revision.
    pub fn projector_name(&self) -> String {
        format!("hf:{}@{}:{PROJECTOR}", self.repository, self.revision)
    }

    /// Where to fetch the JSON that [`listing`](Self::listing) reads.
    pub fn listing_url(&self, endpoint: &str) -> String {
        format!("{endpoint}/api/models/{}/revision/{}?blobs=true", self.repository, self.revision)
    }

    pub fn listing(&self, endpoint: &str, json: &str) -> Result<Listing> {
        let hex = |value: &Value| {
            let is_hex = |text: &&str| !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_hexdigit());
            value.as_str().filter(is_hex).map(str::to_ascii_lowercase)
        };
        // Hosts use these names as paths, so none may escape its folder.
        let is_plain = |name: &&str| {
            name.split('/').all(|part| !matches!(part, "" | "." | "..") && !part.contains(['\\', ':']))
        };
        let read = || {
            let answer: Value = serde_json::from_str(json).ok()?;
            let commit = hex(&answer["sha"])?;
            let file = |sibling: &Value| {
                let path = sibling["rfilename"].as_str().filter(is_plain)?;
                Some(HubFile {
                    path: path.into(),
                    url: format!("{endpoint}/{}/resolve/{commit}/{}", self.repository, escape_path(path)),
                    size: sibling["lfs"]["size"].as_u64().or(sibling["size"].as_u64()),
                    sha256: hex(&sibling["lfs"]["sha256"]),
                    // The blob of an LFS file is only a pointer to it.
                    blob_id: hex(&sibling["blobId"]).filter(|_| sibling["lfs"].is_null()),
                })
            };
            let files = answer["siblings"].as_array()?.iter().filter_map(file).collect();
            Some(Listing { repository: self.repository.clone(), files })
        };
        read().ok_or_else(|| error!(Http, "the hub's answer for {} is not a list of files", self.repository))
    }
}

/// The `hf:` name that a projector is fetched under: `source` if that names a file, and otherwise the name of its
/// repository's projector. Any other source is returned as it is.
pub fn projector_source(source: &str) -> Result<String> {
    let name = HubName::parse(source)?.filter(|name| !matches!(name.choice, Choice::File(_)));
    Ok(name.map_or(source.into(), |name| name.projector_name()))
}

/// Whether a file is a model or its first shard, and not something that goes beside one.
fn is_model(path: &str) -> bool {
    let lower = path.to_ascii_lowercase();
    let is_draft_head = lower.split('/').any(|part| {
        DRAFT_HEADS
            .iter()
            .any(|head| part.strip_prefix(head).is_some_and(|rest| rest.is_empty() || rest.starts_with('-')))
    });
    lower.ends_with(".gguf")
        && !lower.contains(PROJECTOR)
        && !lower.contains("imatrix.gguf")
        && !is_draft_head
        && shard_names(path)[0] == path
}

/// The model in the name of one of whisper.cpp's files: `base.en-q5_1` in `ggml-base.en-q5_1.bin`.
fn ggml_model(path: &str) -> Option<&str> {
    path.strip_prefix("ggml-")?.strip_suffix(".bin")
}

impl Listing {
    pub fn file(&self, path: &str) -> Option<&HubFile> {
        self.files.iter().find(|file| file.path == path)
    }

    /// The projector to use with the repository's models, if it has any.
    pub fn projector(&self) -> Option<&HubFile> {
        let projectors = self.files.iter().filter(|file| {
            let lower = file.path.to_ascii_lowercase();
            lower.ends_with(".gguf") && lower.contains(PROJECTOR)
        });
        projectors.min_by_key(|file| {
            PREFERRED_PROJECTORS.iter().take_while(|kind| !has_type(&file.path, kind)).count()
        })
    }

    /// The shards of the model that `choice` stands for.
    pub fn choose(&self, choice: &Choice) -> Result<Vec<&HubFile>> {
        let repository = &self.repository;
        if matches!(choice, Choice::Quant(quant) if quant == PROJECTOR) {
            let missing = || error!(InvalidArgument, "{repository} has no projector (an {PROJECTOR} file)");
            return Ok(vec![self.projector().ok_or_else(missing)?]);
        }
        let paths = self.files.iter().map(|file| &file.path);
        let has_gguf = paths.clone().any(|path| is_model(path));
        let models: Vec<&String> =
            paths.filter(|path| if has_gguf { is_model(path) } else { ggml_model(path).is_some() }).collect();
        // "Q4_0" does not match "Q4_0_4_4". Among several matches, the shortest name wins. whisper.cpp keeps models
        // of every size in one repository, so there a type alone is no choice.
        let of_type = |quant: &str| {
            let matches = |name: &&String| match ggml_model(name) {
                Some(model) => model.eq_ignore_ascii_case(quant),
                None => has_type(name, quant),
            };
            models.iter().copied().filter(matches).min_by_key(|name| name.len())
        };
        let found = match choice {
            Choice::File(file) => self.file(file).map(|file| &file.path),
            Choice::Quant(quant) => of_type(quant),
            Choice::Any if models.len() == 1 => Some(models[0]),
            Choice::Any => PREFERRED.iter().find_map(|quant| of_type(quant)),
        };
        if let Some(name) = found {
            let find = |shard: &String| {
                self.file(shard).ok_or_else(|| error!(CorruptModel, "{repository} lacks the shard {shard}"))
            };
            return shard_names(name).iter().map(find).collect();
        }
        ensure!(
            !models.is_empty(),
            InvalidArgument,
            "{repository} has no GGUF file; `minnow convert` can make one"
        );
        let names = models.iter().map(|name| name.as_str()).collect::<Vec<_>>().join(", ");
        match choice {
            Choice::File(wanted) | Choice::Quant(wanted) => {
                bail!(InvalidArgument, "{repository} has no {wanted}; it has {names}")
            }
            Choice::Any => bail!(InvalidArgument, "name one of the files in {repository}: {names}"),
        }
    }
}

/// Percent-encodes a file's path for a URL.
pub fn escape_path(path: &str) -> String {
    let escape = |byte: u8| match byte {
        _ if byte.is_ascii_alphanumeric() || b"-_./".contains(&byte) => char::from(byte).to_string(),
        _ => format!("%{byte:02X}"),
    };
    path.bytes().map(escape).collect()
}

fn has_type(name: &str, quant: &str) -> bool {
    let name = name.to_ascii_uppercase();
    let quant = quant.to_ascii_uppercase();
    name.match_indices(&quant).any(|(at, _)| {
        (at == 0 || name[..at].ends_with(['-', '.', '_', '/']))
            && name[at + quant.len()..].starts_with(['-', '.', '/'])
    })
}
