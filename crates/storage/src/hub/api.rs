//! The two questions that the hub is asked: which commit a revision is, and which files that has.

use std::collections::BTreeMap;

use reqwest::Url;
use reqwest::header::{HeaderMap, LINK};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use weightplane_base::{Control, Error, Result};

use super::HubError;
use super::client::{Client, header};
use super::tree::{FileInfo, Tree, is_commit};
use crate::net::retry;

/// The hub puts 1,000 files on a page, and advises against more than 100,000 in a repository.
const MAX_PAGES: usize = 1000;

pub(super) struct Api<'a> {
    pub(super) client: &'a Client,
    pub(super) retries: u8,
    pub(super) control: &'a Control,
}

#[derive(Deserialize)]
struct Revision {
    sha: String,
}

#[derive(Deserialize)]
struct Listed {
    r#type: String,
    path: String,
    oid: String,
    #[serde(default)]
    size: u64,
    lfs: Option<Lfs>,
    #[serde(rename = "xetHash")]
    xet_hash: Option<String>,
}

#[derive(Deserialize)]
struct Lfs {
    oid: String,
    size: u64,
}

impl Api<'_> {
    pub(super) fn commit(&self) -> Result<String> {
        let (_, Revision { sha }) = self.get(&self.url("revision", &self.client.address.revision))?;
        if is_commit(&sha) { Ok(sha) } else { Err(self.bad_answer(format!("{sha:?} is not a commit"))) }
    }

    pub(super) fn tree(&self, commit: &str) -> Result<Tree> {
        let mut url = self.url("tree", commit);
        url.set_query(Some("recursive=true&expand=false"));
        let mut files = BTreeMap::new();
        for _ in 0..MAX_PAGES {
            let (headers, page): (_, Vec<Listed>) = self.get(&url)?;
            files.extend(page.into_iter().filter(|listed| listed.r#type == "file").map(Listed::into_file));
            let Some(next) = next_page(&headers) else { return self.checked(Tree::new(files)) };
            // A mirror passes on the hub's own link, so only the cursor is taken from it.
            url.set_query(next.split_once('?').map(|(_, query)| query));
        }
        Err(self.bad_answer("its list of files does not end".into()))
    }

    fn checked(&self, tree: Tree) -> Result<Tree> {
        // A gated repository lists its files to anyone, but with stars for their hashes.
        if tree.files.values().filter_map(|info| info.lfs_sha256.as_ref()).any(|hash| hash.starts_with('*')) {
            return Err(HubError::Gated { repo: self.client.address.repo.clone() }.into());
        }
        match tree.unsound_file() {
            Some(path) => Err(self.bad_answer(format!("the name or hash of {path:?} is not valid"))),
            None => Ok(tree),
        }
    }

    fn url(&self, question: &str, revision: &str) -> Url {
        let repo = self.client.address.repo.split('/');
        self.client.url(["api", "models"].into_iter().chain(repo).chain([question, revision]))
    }

    fn get<T: DeserializeOwned>(&self, url: &Url) -> Result<(HeaderMap, T)> {
        let shown = self.client.address.to_string();
        let request = self.client.request(&shown, self.client.settings.metadata_timeout, self.control);
        let (headers, body) = retry(self.retries, self.control, || request.document(url.clone()))?;
        let value = serde_json::from_slice(&body)
            .map_err(|error| self.bad_answer(format!("it is not the expected JSON ({error})")))?;
        Ok((headers, value))
    }

    fn bad_answer(&self, problem: String) -> Error {
        HubError::BadAnswer { path: self.client.address.to_string(), problem }.into()
    }
}

impl Listed {
    fn into_file(self) -> (String, FileInfo) {
        let Self { path, oid: blob_id, size, lfs, xet_hash, .. } = self;
        let (lfs_sha256, lfs_size) = lfs.map(|lfs| (lfs.oid, lfs.size)).unzip();
        (path, FileInfo { size: lfs_size.unwrap_or(size), blob_id, lfs_sha256, lfs_size, xet_hash })
    }
}

fn next_page(headers: &HeaderMap) -> Option<&str> {
    let mut links = header(headers, LINK.as_str())?.split('<').filter_map(|link| link.split_once('>'));
    links.find(|(_, parameters)| parameters.contains("rel=\"next\"")).map(|(url, _)| url)
}
