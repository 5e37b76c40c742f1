//! Turns `hf:owner/repo[@revision][:QUANT or /file]` into addresses. The host does the fetching.

use minnow_engine::{Result, bail, ensure, error, gguf::shard_names};
use serde_json::Value;

const HUB: &str = "https://huggingface.co";

/// Tried in order when a name gives no type and the repository has several.
const PREFERRED: &[&str] = &["Q4_K_M", "Q4_0", "Q8_0", "F16", "BF16"];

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
pub struct Listing {
    pub repository: String,
    pub commit: String,
    pub files: Vec<String>,
}

impl HubName {
    /// Gives `None` for text that does not start with `hf:`.
    pub fn parse(text: &str) -> Result<Option<Self>> {
        let Some(name) = text.strip_prefix("hf:") else { return Ok(None) };
        let malformed =
            || error!(InvalidArgument, "\"{text}\" should be hf:owner/repo[@revision][:QUANT or /file]");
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
        if ![owner, repo, revision].into_iter().all(is_word) {
            return Err(malformed());
        }
        Ok(Some(Self { repository: format!("{owner}/{repo}"), revision: revision.into(), choice }))
    }

    /// Whether a hub token may be sent to `url`.
    pub fn is_hub_url(url: &str) -> bool {
        url.strip_prefix(HUB).is_some_and(|path| path.starts_with('/'))
    }

    /// Where to fetch the JSON that [`listing`](Self::listing) reads.
    pub fn listing_url(&self) -> String {
        format!("{HUB}/api/models/{}/revision/{}", self.repository, self.revision)
    }

    pub fn listing(&self, json: &str) -> Result<Listing> {
        let read = || {
            let answer: Value = serde_json::from_str(json).ok()?;
            let commit = answer["sha"]
                .as_str()
                .filter(|sha| !sha.is_empty() && sha.bytes().all(|byte| byte.is_ascii_hexdigit()))?;
            let names = answer["siblings"].as_array()?.iter().filter_map(|file| file["rfilename"].as_str());
            // Hosts use these names as paths.
            let is_plain = |name: &&str| {
                name.split('/').all(|part| !matches!(part, "" | "." | "..") && !part.contains(['\\', ':']))
            };
            let files = names.filter(is_plain).map(str::to_owned).collect();
            Some(Listing { repository: self.repository.clone(), commit: commit.into(), files })
        };
        read().ok_or_else(|| error!(Http, "the hub's answer for {} is not a list of files", self.repository))
    }
}

impl Listing {
    /// Pinned to the commit, so that all shards are of one upload.
    pub fn url(&self, file: &str) -> String {
        format!("{HUB}/{}/resolve/{}/{}", self.repository, self.commit, escape_path(file))
    }

    /// The shards of the GGUF model that `choice` stands for.
    pub fn choose(&self, choice: &Choice) -> Result<Vec<String>> {
        let repository = &self.repository;
        let is_model = |name: &&String| {
            let lower = name.to_ascii_lowercase();
            lower.ends_with(".gguf")
                && !lower.contains("mmproj")
                && !lower.contains("imatrix.gguf")
                && shard_names(name)[0] == **name
        };
        let models: Vec<&String> = self.files.iter().filter(is_model).collect();
        // Of "Q4_0" and "Q4_0_4_4", only the first is a Q4_0; of equals, the plainest name wins.
        let of_type = |quant: &str| {
            models.iter().copied().filter(|name| has_type(name, quant)).min_by_key(|name| name.len())
        };
        let found = match choice {
            Choice::File(file) => self.files.iter().find(|name| *name == file),
            Choice::Quant(quant) => of_type(quant),
            Choice::Any if models.len() == 1 => Some(models[0]),
            Choice::Any => PREFERRED.iter().find_map(|quant| of_type(quant)),
        };
        if let Some(name) = found {
            return Ok(shard_names(name));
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

/// A file's path as it stands in a URL.
pub fn escape_path(path: &str) -> String {
    let escape = |byte: u8| match byte {
        _ if byte.is_ascii_alphanumeric() || b"-_./".contains(&byte) => char::from(byte).to_string(),
        _ => format!("%{byte:02X}"),
    };
    path.bytes().map(escape).collect()
}

/// Given the URL of any shard, those of all. They share its query.
pub fn shard_urls(url: &str) -> Vec<String> {
    let (path, query) = url.split_at(url.find(['?', '#']).unwrap_or(url.len()));
    shard_names(path).into_iter().map(|path| path + query).collect()
}

fn has_type(name: &str, quant: &str) -> bool {
    let (name, quant) = (name.to_ascii_uppercase(), quant.to_ascii_uppercase());
    name.match_indices(&quant).any(|(at, _)| {
        (at == 0 || name[..at].ends_with(['-', '.', '_', '/']))
            && name[at + quant.len()..].starts_with(['-', '.', '/'])
    })
}
