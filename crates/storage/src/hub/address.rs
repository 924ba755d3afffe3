use std::fmt;

use weightplane_base::Result;

use crate::{StorageError, is_plain_name};

const DEFAULT_REVISION: &str = "main";

/// A repository and a revision, as the user named them. Both are safe to use as relative paths.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Address {
    pub(super) repo: String,
    pub(super) revision: String,
}

impl Address {
    /// Splits what follows `hf://` into an address and a path inside the repository.
    pub(super) fn parse(text: &str) -> Result<(Self, String)> {
        let bad = |expected| StorageError::BadUrl { url: format!("hf://{text}"), expected };
        let parts: Vec<_> = text.trim_end_matches('/').split('/').collect();
        let id_len = if parts[0].contains('@') { 1 } else { parts.len().min(2) };
        let (id, mut path) = (parts[..id_len].join("/"), &parts[id_len..]);
        let (repo, mut revision) = match id.split_once('@') {
            Some((repo, revision)) => (repo, revision.replace("%2F", "/").replace("%2f", "/")),
            None => (&*id, DEFAULT_REVISION.into()),
        };
        if let ("refs", [kind, name, rest @ ..]) = (&*revision, path) {
            (revision, path) = (format!("refs/{kind}/{name}"), rest);
        }
        if !repo.split('/').all(is_repo_name) {
            return Err(bad("hf://org/name[@revision][/path]").into());
        }
        if !revision.split('/').chain(path.iter().copied()).all(is_plain_name) {
            return Err(bad("a revision and a path with no empty, `.` or `..` parts").into());
        }
        Ok((Self { repo: repo.into(), revision }, path.join("/")))
    }

    /// The URL of `path`, in a form that [`parse`](Self::parse) reads back.
    pub(super) fn show(&self, path: &str) -> String {
        match path {
            "" => self.to_string(),
            _ if self.repo.contains('/') || self.revision != DEFAULT_REVISION => format!("{self}/{path}"),
            _ => format!("{self}@{DEFAULT_REVISION}/{path}"),
        }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { repo, revision } = self;
        match revision.split('/').collect::<Vec<_>>()[..] {
            [DEFAULT_REVISION] => write!(f, "hf://{repo}"),
            ["refs", _, _] => write!(f, "hf://{repo}@{revision}"),
            _ => write!(f, "hf://{repo}@{}", revision.replace('/', "%2F")),
        }
    }
}

/// The hub forbids `--`, which stands for `/` in the cache.
fn is_repo_name(name: &str) -> bool {
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
    is_plain_name(name) && name.chars().all(is_allowed) && !name.contains("--")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn urls_split_and_read_back() {
        for (text, repo, revision, path) in [
            ("org/name", "org/name", "main", ""),
            ("gpt2", "gpt2", "main", ""),
            ("gpt2@main/config.json", "gpt2", "main", "config.json"),
            ("org/name/sub/a@b", "org/name", "main", "sub/a@b"),
            ("org/name@v1.0/sub", "org/name", "v1.0", "sub"),
            ("org/name@refs/pr/1", "org/name", "refs/pr/1", ""),
            ("org/name@refs/pr/1/sub/file", "org/name", "refs/pr/1", "sub/file"),
            ("org/name@team%2Ffix/file", "org/name", "team/fix", "file"),
        ] {
            let (address, found) = Address::parse(text).unwrap();
            assert_eq!((&*address.repo, &*address.revision, &*found), (repo, revision, path));
            assert_eq!(address.show(path), format!("hf://{text}"));
        }
    }

    #[test]
    fn urls_that_could_leave_the_cache_are_refused() {
        for text in
            ["", "/name", "../x", "a/..", "a--b/c", "a/b@", "a/b@..%2Fx", "a/b/../c", "a/b?x", "a/b//c"]
        {
            assert!(Address::parse(text).is_err(), "{text}");
        }
    }
}
