//! The variables of `huggingface_hub`, with its defaults and its order of precedence.

use std::path::PathBuf;
use std::time::Duration;
use std::{fs, io};

use reqwest::Url;
use reqwest::header::HeaderValue;
use weightplane_base::Result;

use crate::{Environment, StorageError};

const DEFAULT_ENDPOINT: &str = "https://huggingface.co";
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) struct Settings {
    pub(super) cache: PathBuf,
    pub(super) endpoint: Url,
    pub(super) authorization: Option<HeaderValue>,
    pub(super) offline: bool,
    /// The longest silence while asking about a repository, and while reading a file.
    pub(super) metadata_timeout: Duration,
    pub(super) download_timeout: Duration,
    pub(super) retries: u8,
}

impl Settings {
    pub(super) fn new(environment: &Environment) -> Result<Self> {
        let path = |name| environment.path(name);
        let caches = path("XDG_CACHE_HOME").unwrap_or_else(|| environment.home().join(".cache"));
        let home = path("HF_HOME").unwrap_or_else(|| caches.join("huggingface"));
        let endpoint = environment.http_url("HF_ENDPOINT")?.or_else(|| Url::parse(DEFAULT_ENDPOINT).ok());
        let endpoint = endpoint.ok_or(StorageError::BadSetting { name: "HF_ENDPOINT", expected: "a URL" })?;
        let token_file = path("HF_TOKEN_PATH").unwrap_or_else(|| home.join("token"));
        Ok(Self {
            cache: path("HF_HUB_CACHE").or(path("HUGGINGFACE_HUB_CACHE")).unwrap_or_else(|| home.join("hub")),
            endpoint,
            authorization: authorization(environment, token_file)?,
            offline: match environment.get("HF_HUB_OFFLINE") {
                Some(_) => environment.is_on("HF_HUB_OFFLINE"),
                None => environment.is_on("TRANSFORMERS_OFFLINE"),
            },
            metadata_timeout: environment.timeout("HF_HUB_ETAG_TIMEOUT", DEFAULT_TIMEOUT)?,
            download_timeout: environment.timeout("HF_HUB_DOWNLOAD_TIMEOUT", DEFAULT_TIMEOUT)?,
            retries: environment.retries()?,
        })
    }
}

fn authorization(environment: &Environment, token_file: PathBuf) -> Result<Option<HeaderValue>> {
    if environment.is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN") {
        return Ok(None);
    }
    let token = match environment.get("HF_TOKEN").or(environment.get("HUGGING_FACE_HUB_TOKEN")) {
        Some(token) => token.to_owned(),
        None => match fs::read_to_string(&token_file) {
            // A shared HF_HOME often holds the token of someone else.
            Err(error)
                if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::PermissionDenied) =>
            {
                return Ok(None);
            }
            result => result.map_err(StorageError::io("read", &token_file))?,
        },
    };
    let token = token.trim_start_matches('\u{feff}').trim();
    let mut header = HeaderValue::try_from(format!("Bearer {token}"))
        .map_err(|_| StorageError::BadSetting { name: "the hub token", expected: "one line of text" })?;
    header.set_sensitive(true);
    Ok((!token.is_empty()).then_some(header))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_cache_variable_overrides_the_one_before() {
        let mut environment = Environment::default();
        for (name, value, cache) in [
            ("HOME", "/nowhere", "/nowhere/.cache/huggingface/hub"),
            ("XDG_CACHE_HOME", "~/xdg", "/nowhere/xdg/huggingface/hub"),
            ("HF_HOME", "~/hf", "/nowhere/hf/hub"),
            ("HUGGINGFACE_HUB_CACHE", "/legacy", "/legacy"),
            ("HF_HUB_CACHE", "/new", "/new"),
        ] {
            environment = environment.with(name, value);
            assert_eq!(Settings::new(&environment).unwrap().cache, PathBuf::from(cache));
        }
    }

    #[test]
    fn timeouts_are_capped_and_checked() {
        let environment = Environment::from_iter([("HOME", "/nowhere")]);
        let with = |value| Settings::new(&environment.clone().with("HF_HUB_ETAG_TIMEOUT", value));
        assert_eq!(with("1500000000").unwrap().metadata_timeout, Duration::from_secs(600));
        assert_eq!(with("0").unwrap().metadata_timeout, DEFAULT_TIMEOUT);
        assert!(["soon", "-1", "NaN"].into_iter().all(|value| with(value).is_err()));
    }
}
