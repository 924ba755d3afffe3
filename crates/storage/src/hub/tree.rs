//! The files of one commit.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{Entry, EntryKind};

const FORMAT_VERSION: u32 = 1;
const SHA1_DIGITS: usize = 40;
const SHA256_DIGITS: usize = 64;

/// Serialised, this is `trees/<commit>.json` as `huggingface_hub` caches it.
#[derive(Serialize, Deserialize)]
pub(super) struct Tree {
    format_version: u32,
    pub(super) files: BTreeMap<String, FileInfo>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct FileInfo {
    pub(super) size: u64,
    /// Git's id, which for an LFS file is that of its pointer.
    pub(super) blob_id: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) lfs_sha256: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) lfs_size: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) xet_hash: Option<String>,
}

impl FileInfo {
    /// A cached file, known only by its size and the name of its blob.
    pub(super) fn of_blob(size: u64, name: &str) -> Self {
        let lfs_sha256 = (name.len() == SHA256_DIGITS).then(|| name.into());
        Self { size, blob_id: name.into(), lfs_sha256, ..Self::default() }
    }

    /// The hash of the contents, if it is well formed and so safe as the name of a blob.
    pub(super) fn hash(&self) -> Option<&str> {
        match &self.lfs_sha256 {
            Some(hash) => is_hex(hash, SHA256_DIGITS).then_some(hash),
            None => is_hex(&self.blob_id, SHA1_DIGITS).then_some(&self.blob_id),
        }
    }
}

impl Tree {
    pub(super) fn new(files: BTreeMap<String, FileInfo>) -> Self {
        Self { format_version: FORMAT_VERSION, files }
    }

    pub(super) fn from_json(bytes: &[u8]) -> Option<Self> {
        let tree: Self = serde_json::from_slice(bytes).ok()?;
        (tree.format_version == FORMAT_VERSION && tree.unsound_file().is_none()).then_some(tree)
    }

    /// A file whose path or hash no Git repository could have.
    pub(super) fn unsound_file(&self) -> Option<&str> {
        let leads_out = |path: &str| path.split('/').any(|part| matches!(part, "" | "." | ".."));
        self.files
            .iter()
            .find(|(path, info)| leads_out(path) || info.hash().is_none())
            .map(|(path, _)| &**path)
    }

    pub(super) fn kind(&self, path: &str) -> Option<EntryKind> {
        if self.files.contains_key(path) {
            Some(EntryKind::File)
        } else {
            (path.is_empty() || self.below(path).next().is_some()).then_some(EntryKind::Folder)
        }
    }

    pub(super) fn list(&self, folder: &str) -> Vec<Entry> {
        let entry = |rest: &str| match rest.split_once('/') {
            Some((name, _)) => Entry { name: name.into(), kind: EntryKind::Folder },
            None => Entry { name: rest.into(), kind: EntryKind::File },
        };
        let mut entries: Vec<_> = self.below(folder).map(entry).collect();
        entries.dedup();
        entries
    }

    /// The paths of all files under `folder`, relative to it.
    fn below(&self, folder: &str) -> impl Iterator<Item = &str> {
        let prefix = if folder.is_empty() { String::new() } else { format!("{folder}/") };
        self.files.range(prefix.clone()..).map_while(move |(path, _)| path.strip_prefix(&prefix))
    }
}

pub(super) fn is_commit(text: &str) -> bool {
    is_hex(text, SHA1_DIGITS)
}

fn is_hex(text: &str, digits: usize) -> bool {
    text.len() == digits && text.bytes().all(|digit| matches!(digit, b'0'..=b'9' | b'a'..=b'f'))
}
