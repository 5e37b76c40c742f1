//! Model URLs: finds a model's other shards, derives its key in the download cache, and redacts secrets.

use minnow_engine::gguf::shard_names;

/// A provider's scheme for presigned URLs. The signature changes from one visit to the next, while the file
/// stays the same.
struct SigningScheme {
    /// A URL uses this scheme only if it has all of these parameters. On its own, one such as `sig` may
    /// select the file.
    required: &'static [&'static str],
    /// The other parameters of the signature. One that ends in a hyphen stands for all that start with it.
    optional: &'static [&'static str],
}

const AZURE_SAS: &[&str] = &[
    "se", "si", "sp", "st", "sr", "ss", "srt", "sip", "spr", "sdd", "ses", "skoid", "sktid", "skt", "ske",
    "sks", "skv", "saoid", "suoid", "scid", "rscc", "rscd", "rsce", "rscl", "rsct",
];

const SIGNING_SCHEMES: &[SigningScheme] = &[
    // S3 and Google Cloud Storage, version 4.
    SigningScheme { required: &["x-amz-signature", "x-amz-date"], optional: &["x-amz-"] },
    SigningScheme { required: &["x-goog-signature", "x-goog-date"], optional: &["x-goog-"] },
    // The same, version 2.
    SigningScheme { required: &["awsaccesskeyid", "signature", "expires"], optional: &["x-amz-"] },
    SigningScheme { required: &["googleaccessid", "signature", "expires"], optional: &[] },
    // CloudFront, with a canned policy and a custom one.
    SigningScheme { required: &["key-pair-id", "signature", "expires"], optional: &["policy"] },
    SigningScheme { required: &["key-pair-id", "signature", "policy"], optional: &[] },
    // Google Cloud CDN.
    SigningScheme { required: &["keyname", "signature", "expires"], optional: &["urlprefix"] },
    // Azure, with an expiry time and with a stored policy.
    SigningScheme { required: &["sv", "sig", "se"], optional: AZURE_SAS },
    SigningScheme { required: &["sv", "sig", "si"], optional: AZURE_SAS },
];

/// The part before the query, and the rest.
fn split_query(url: &str) -> (&str, &str) {
    url.split_at(url.find(['?', '#']).unwrap_or(url.len()))
}

/// Given the URL of any shard, those of all. They share its query.
pub fn shard_urls(url: &str) -> Vec<String> {
    let (path, query) = split_query(url);
    shard_names(path).into_iter().map(|path| path + query).collect()
}

/// The URL as a key in the download cache. Every query parameter stays, unless it is part of a complete
/// signature.
pub fn without_signature(url: &str) -> String {
    let Some((path, query)) = url.split_once('?') else { return url.into() };
    let name_of = |parameter: &str| parameter.split('=').next().unwrap_or_default().to_ascii_lowercase();
    let has = |name: &&str| query.split('&').any(|parameter| name_of(parameter) == *name);
    let Some(scheme) = SIGNING_SCHEMES.iter().find(|scheme| scheme.required.iter().all(has)) else {
        return url.into();
    };
    let signs = |name: &str| {
        let mut known = scheme.required.iter().chain(scheme.optional);
        known.any(|known| name == *known || (known.ends_with('-') && name.starts_with(known)))
    };
    let kept: Vec<_> = query.split('&').filter(|parameter| !signs(&name_of(parameter))).collect();
    if kept.is_empty() { path.into() } else { format!("{path}?{}", kept.join("&")) }
}

/// For an error, a log or a report: no query, user name or password, since any of them may be a secret.
pub fn without_secrets(url: &str) -> String {
    let address = split_query(url).0;
    let Some((scheme, rest)) = address.split_once("://") else { return address.into() };
    let authority = rest.split('/').next().unwrap_or_default();
    format!("{scheme}://{}", &rest[authority.rfind('@').map_or(0, |at| at + 1)..])
}
