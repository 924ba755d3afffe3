//! The numbered commits. Only one writer can create the next, and that decides every race.

use std::collections::HashMap;
use std::sync::{Mutex, PoisonError};

use serde::{Deserialize, Serialize};
use weightplane_base::{Control, ErrorKind, Result, map_parallel};
use weightplane_storage::{Location, is_plain_name};

use crate::CheckpointError;
use crate::manifest::SEAL;

pub(crate) const COMMITS: &str = "commits";
pub(crate) const VERSIONS: &str = "versions";
/// Far more versions than anyone keeps.
const MAX_LINE: u64 = 1 << 24;
/// Reading small files is mostly waiting.
pub(crate) const READERS: usize = 8;

/// Whether a version stands alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    /// It needs only its own files.
    Base,
    /// It also needs files that earlier versions wrote.
    Delta,
}

/// What the log says of one version.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct VersionRecord {
    /// The step.
    pub step: u64,
    /// Whether it stands alone.
    pub kind: Kind,
    /// The step that it followed.
    pub parent: Option<u64>,
    /// Tells it from any other version of the same step. Compaction keeps it.
    pub id: String,
    /// The id of the version that it followed.
    pub parent_id: Option<String>,
    /// The bytes of data that it wrote.
    pub bytes: u64,
    /// The bytes of all the data files that it needs.
    pub total_bytes: u64,
    /// When its save began, in seconds since 1970.
    pub time: u64,
    /// How long it took until the commit, in milliseconds.
    pub duration_ms: u64,
    /// Its folder within `versions`.
    pub folder: String,
    /// The digest of its manifest's outline.
    pub manifest: String,
}

/// One file of the log. The default is the state of an empty store.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Commit {
    pub(crate) number: u64,
    /// The number of the last commit that was a save, or that gave up on the saves in progress. A
    /// save can commit only in the epoch that it began in.
    pub(crate) epoch: u64,
    /// The commits whose versions are kept, by step, as runs of numbers with both ends included.
    line: Vec<(u64, u64)>,
    pub(crate) version: Option<VersionRecord>,
}

impl Commit {
    pub(crate) fn line(&self) -> Vec<u64> {
        self.line.iter().flat_map(|&(first, last)| first..=last).collect()
    }

    pub(crate) fn latest(&self) -> Option<u64> {
        self.line.last().map(|run| run.1)
    }

    /// The commit after this one. A `version` is in `line` under the new number.
    pub(crate) fn followed_by(&self, line: &[u64], version: Option<VersionRecord>, new_epoch: bool) -> Self {
        let (number, runs) = (self.number + 1, line.chunk_by(|a, b| a + 1 == *b));
        let line = runs.map(|run| (run[0], run[run.len() - 1])).collect();
        Self { number, epoch: if new_epoch { number } else { self.epoch }, line, version }
    }
}

pub(crate) struct Log {
    pub(crate) root: Location,
    /// The versions of the commits read so far.
    cache: Mutex<HashMap<u64, VersionRecord>>,
}

impl Log {
    pub(crate) fn new(root: Location) -> Self {
        Self { root, cache: Mutex::default() }
    }

    pub(crate) fn path(number: u64) -> String {
        format!("{COMMITS}/{number:010}.json")
    }

    pub(crate) fn conflict(&self) -> weightplane_base::Error {
        CheckpointError::Conflict { store: self.root.to_string() }.into()
    }

    /// The names in one of the store's folders, which need not exist yet.
    pub(crate) fn names_in(&self, folder: &str) -> Result<Vec<String>> {
        match self.root.join(folder).list() {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Vec::new()),
            entries => Ok(entries?.into_iter().map(|entry| entry.name).collect()),
        }
    }

    /// The numbers of the commits that are there, ascending.
    pub(crate) fn numbers(&self) -> Result<Vec<u64>> {
        let number =
            |name: String| name.strip_suffix(".json").filter(|digits| digits.len() == 10)?.parse().ok();
        Ok(self.names_in(COMMITS)?.into_iter().filter_map(number).collect())
    }

    pub(crate) fn head(&self) -> Result<Commit> {
        let mut tried = None;
        loop {
            let Some(number) = self.numbers()?.pop() else { return Ok(Commit::default()) };
            match self.read(number) {
                // A writer has moved on and removed it since the listing.
                Err(error)
                    if error.kind() == ErrorKind::NotFound && tried.replace(number) != Some(number) => {}
                Err(cause) if cause.kind() == ErrorKind::Corrupt => {
                    return Err(CheckpointError::DamagedHead { cause }.into());
                }
                Ok(head) => {
                    // A store that was emptied and begun again uses its numbers anew.
                    let mut cache = self.cache.lock().unwrap_or_else(PoisonError::into_inner);
                    let is_news = |own: &VersionRecord| cache.get(&number) != Some(own);
                    if head.version.as_ref().is_none_or(is_news) {
                        cache.clear();
                    }
                    cache.extend(head.version.clone().map(|version| (number, version)));
                    return Ok(head);
                }
                result => return result,
            }
        }
    }

    pub(crate) fn read(&self, number: u64) -> Result<Commit> {
        let location = self.root.join(&Self::path(number));
        let commit: Commit = SEAL.read(&location)?;
        let length = commit
            .line
            .iter()
            .try_fold(0u64, |sum, &(first, last)| sum.checked_add(last.checked_sub(first)?)?.checked_add(1));
        let is_sound = commit.number == number
            && commit.epoch <= number
            && commit.line.iter().all(|&(_, last)| last <= number)
            && length.is_some_and(|length| length <= MAX_LINE)
            && commit.version.as_ref().is_none_or(|version| is_plain_name(&version.folder));
        if is_sound {
            return Ok(commit);
        }
        Err(CheckpointError::Inconsistent {
            path: location.to_string(),
            problem: format!("it cannot be commit {number}"),
        }
        .into())
    }

    /// The version of the commit `number`.
    pub(crate) fn record(&self, number: u64) -> Result<VersionRecord> {
        let cache = || self.cache.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(record) = cache().get(&number) {
            return Ok(record.clone());
        }
        let path = self.root.join(&Self::path(number)).to_string();
        let record = self
            .read(number)?
            .version
            .ok_or(CheckpointError::Inconsistent { path, problem: "it has no version".into() })?;
        cache().insert(number, record.clone());
        Ok(record)
    }

    /// The versions of `line`. One that cannot be read does not hide the others.
    pub(crate) fn records(&self, line: &[u64], control: &Control) -> Result<Vec<Result<VersionRecord>>> {
        map_parallel(line, READERS.min(line.len() / 4 + 1), control, |&number| Ok(self.record(number)))
    }

    /// The number and version of `step` in the line of `head`, or of its latest step.
    pub(crate) fn find(
        &self,
        head: &Commit,
        step: Option<u64>,
        control: &Control,
    ) -> Result<Option<(u64, VersionRecord)>> {
        let Some(step) = step else {
            return head.latest().map(|number| Ok((number, self.record(number)?))).transpose();
        };
        let line = head.line();
        // Steps rise along the line. Where a damaged commit misleads the search, all are read.
        let guess =
            line.partition_point(|&number| self.record(number).is_ok_and(|record| record.step < step));
        let guessed = line.get(guess).and_then(|&number| Some((number, self.record(number).ok()?)));
        if guessed.as_ref().is_some_and(|(_, record)| record.step == step) {
            return Ok(guessed);
        }
        let mut records = self.records(&line, control)?;
        if let Some(index) =
            records.iter().position(|record| record.as_ref().is_ok_and(|record| record.step == step))
        {
            return Ok(Some((line[index], records.swap_remove(index)?)));
        }
        let steps: Vec<_> = records.into_iter().map(|record| Ok(record?.step)).collect::<Result<_>>()?;
        let store = self.root.to_string();
        Err(if steps.is_empty() {
            CheckpointError::Empty { store }
        } else {
            CheckpointError::NoSuchStep { store, step, steps }
        }
        .into())
    }

    /// Creates the file of `commit`. False if another commit has its number.
    pub(crate) fn create(&self, commit: &Commit) -> Result<bool> {
        match self.root.join(&Self::path(commit.number)).put_new(&SEAL.close(commit)) {
            // A retried request finds its own file, so a failure to read it must not pass for a lost race.
            Err(error) if error.kind() == ErrorKind::Exists => match self.read(commit.number) {
                Err(error) if error.kind() == ErrorKind::NotFound => Ok(false),
                found => Ok(found? == *commit),
            },
            result => result.map(|()| true),
        }
    }

    /// Commits what `change` makes of the head, trying again for as long as others get in first.
    pub(crate) fn commit(
        &self,
        control: &Control,
        change: impl Fn(&Commit) -> Result<Commit>,
    ) -> Result<Commit> {
        loop {
            control.check()?;
            let commit = change(&self.head()?)?;
            if self.create(&commit)? && self.took_effect(&commit)? {
                self.cache
                    .lock()
                    .unwrap_or_else(PoisonError::into_inner)
                    .extend(commit.version.clone().map(|it| (commit.number, it)));
                return Ok(commit);
            }
        }
    }

    /// False if the number of `commit` was free only because its first holder had been superseded and
    /// removed. Where that cannot be told, it is an error unless trying again does no harm.
    fn took_effect(&self, commit: &Commit) -> Result<bool> {
        if self.numbers()?.last() == Some(&commit.number) {
            return Ok(true);
        }
        let head = self.head()?;
        let Some(own) = commit.version.as_ref().filter(|_| head.epoch >= commit.epoch) else {
            return Ok(false);
        };
        // A save's version may have been compacted since, or been followed by another.
        let is_heir = |number: u64| {
            let is_of_own = |it: VersionRecord| it.id == own.id || it.parent_id.as_ref() == Some(&own.id);
            commit.epoch == commit.number
                && number > commit.number
                && self.record(number).is_ok_and(is_of_own)
        };
        if head.line().into_iter().any(|number| number == commit.number || is_heir(number)) {
            return Ok(true);
        }
        let cause = "another writer has already replaced it".into();
        Err(CheckpointError::System { what: "confirm the commit", cause }.into())
    }
}
