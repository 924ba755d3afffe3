//! HTTP with the hub: redirects, the token, deadlines, and what each status means.

use std::time::Duration;

use reqwest::header::{AUTHORIZATION, CONTENT_RANGE, HeaderMap, LOCATION, RANGE};
use reqwest::{Response, StatusCode, Url, redirect};
use weightplane_base::{Control, Error, Result};

use super::HubError;
use super::address::Address;
use super::settings::Settings;
use crate::net::{self, Failure, PerProcess};
use crate::{StorageError, TEXT_LIMIT};

const MAX_REDIRECTS: usize = 10;

/// Makes requests about one repository.
pub(super) struct Client {
    pub(super) address: Address,
    pub(super) settings: Settings,
    http: PerProcess<reqwest::Client>,
}

/// One attempt at one request.
pub(super) struct Request<'a> {
    client: &'a Client,
    /// What is being read, for messages. They never hold a URL, as a signed one is a secret.
    shown: &'a str,
    timeout: Duration,
    control: &'a Control,
}

impl Client {
    pub(super) fn new(address: Address, settings: Settings) -> Self {
        Self { address, settings, http: PerProcess::new() }
    }

    /// The endpoint followed by `parts`, each of which is escaped.
    pub(super) fn url<'a>(&self, parts: impl IntoIterator<Item = &'a str>) -> Url {
        let mut url = self.settings.endpoint.clone();
        if let Ok(mut path) = url.path_segments_mut() {
            path.pop_if_empty().extend(parts);
        }
        url
    }

    pub(super) fn request<'a>(
        &'a self,
        shown: &'a str,
        timeout: Duration,
        control: &'a Control,
    ) -> Request<'a> {
        Request { client: self, shown, timeout, control }
    }
}

impl Request<'_> {
    /// Fetches a whole answer of the hub's API.
    pub(super) fn document(&self, url: Url) -> Result<(HeaderMap, Vec<u8>), Failure> {
        let (mut response, mut body) = (self.get(url, None)?, Vec::new());
        while let Some(chunk) = self.wait(response.chunk())? {
            body.extend_from_slice(&chunk);
            if body.len() as u64 > TEXT_LIMIT {
                return Err(self.bad_answer("it does not end").into());
            }
        }
        Ok((response.headers().clone(), body))
    }

    /// Fills `out`, which is not empty, from a file of `size` bytes. Returns the URL that served it.
    pub(super) fn range(&self, url: Url, size: u64, offset: u64, out: &mut [u8]) -> Result<Url, Failure> {
        let range = format!("{offset}-{}", offset + out.len() as u64 - 1);
        let is_part = out.len() as u64 != size;
        let mut response = self.get(url, is_part.then_some(&range))?;
        let served = header(response.headers(), CONTENT_RANGE.as_str()).unwrap_or("the whole file");
        if is_part && served != format!("bytes {range}/{size}") {
            return Err(self
                .bad_answer(format!("asked for bytes {range}/{size}, it sent {served:?}"))
                .into());
        }
        let mut filled = 0;
        while let Some(chunk) = self.wait(response.chunk())? {
            let free = out.get_mut(filled..filled + chunk.len());
            free.ok_or_else(|| self.bad_answer("it is too long"))?.copy_from_slice(&chunk);
            filled += chunk.len();
        }
        if filled < out.len() {
            return Err(Failure::Passing(self.failed(format!("only {filled} of {} bytes came", out.len()))));
        }
        Ok(response.url().clone())
    }

    pub(super) fn bad_answer(&self, problem: impl Into<String>) -> Error {
        HubError::BadAnswer { path: self.shown.into(), problem: problem.into() }.into()
    }

    /// Redirects are followed here so that one rule decides who sees the token: only the endpoint.
    fn get(&self, mut url: Url, range: Option<&str>) -> Result<Response, Failure> {
        let Client { settings, http, .. } = self.client;
        if settings.offline {
            let cache = settings.cache.display().to_string();
            return Err(HubError::Offline { path: self.shown.into(), cache }.into());
        }
        let http = http.get_or_make(|| {
            // HTTP/2 would squeeze all parallel ranges through one connection.
            let builder = reqwest::Client::builder().http1_only().redirect(redirect::Policy::none());
            let builder = builder.user_agent(concat!("weightplane/", env!("CARGO_PKG_VERSION")));
            builder.build().map_err(|error| self.failed(net::describe(&error)))
        })?;
        for _ in 0..MAX_REDIRECTS {
            let is_hub = url.origin() == settings.endpoint.origin();
            let mut request = http.get(url.clone());
            if let Some(authorization) = settings.authorization.as_ref().filter(|_| is_hub) {
                request = request.header(AUTHORIZATION, authorization);
            }
            if let Some(range) = range {
                request = request.header(RANGE, format!("bytes={range}"));
            }
            let response = self.wait(async { request.send().await })?;
            match header(response.headers(), LOCATION.as_str()) {
                _ if response.status().is_success() => return Ok(response),
                Some(target) if response.status().is_redirection() => {
                    url = url.join(target).map_err(|_| self.bad_answer("it redirects to no URL"))?;
                }
                _ => return Err(self.refusal(&response, is_hub)),
            }
        }
        Err(self.bad_answer("it redirects in a loop").into())
    }

    fn refusal(&self, response: &Response, is_hub: bool) -> Failure {
        let (status, path) = (response.status(), self.shown.to_owned());
        let Address { repo, revision } = self.client.address.clone();
        let is_passing = matches!(status, StatusCode::REQUEST_TIMEOUT | StatusCode::TOO_MANY_REQUESTS);
        // Elsewhere than at the hub, a refusal is most likely a signed URL that has expired.
        if is_passing || status.is_server_error() || !is_hub {
            return Failure::Passing(self.failed(format!("the server answered {status}")));
        }
        let is_bad_token = header(response.headers(), "x-error-message")
            .is_some_and(|message| message.starts_with("Invalid credentials"));
        match (header(response.headers(), "x-error-code"), status) {
            (Some("GatedRepo"), _) => HubError::Gated { repo }.into(),
            (Some("RevisionNotFound"), _) => HubError::NoRevision { repo, revision }.into(),
            _ if is_bad_token => HubError::Refused { path, reason: "the token is not valid".into() }.into(),
            // The hub does not tell a stranger whether a private repository exists.
            (Some("RepoNotFound"), _) | (_, StatusCode::UNAUTHORIZED) => HubError::NoRepo { repo }.into(),
            (_, StatusCode::NOT_FOUND) => StorageError::NotFound { path }.into(),
            (_, StatusCode::FORBIDDEN) => HubError::Refused { path, reason: status.to_string() }.into(),
            _ => self.failed(format!("the hub answered {status}")).into(),
        }
    }

    fn wait<T>(&self, step: impl Future<Output = reqwest::Result<T>>) -> Result<T, Failure> {
        match net::wait(self.control, async { tokio::time::timeout(self.timeout, step).await })? {
            Ok(Ok(value)) => Ok(value),
            Ok(Err(error)) => Err(Failure::Passing(self.failed(net::describe(&error.without_url())))),
            Err(_) => Err(Failure::Passing(
                StorageError::Stalled { action: "read", path: self.shown.into(), timeout: self.timeout }
                    .into(),
            )),
        }
    }

    fn failed(&self, cause: String) -> Error {
        StorageError::Network { action: "read", path: self.shown.into(), cause }.into()
    }
}

pub(super) fn header<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}
