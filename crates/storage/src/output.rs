use std::path::Path;

use weightplane_base::Result;

use crate::{Entry, EntryKind, Location, Stage, StorageError};

/// Where a job writes, and what it may replace there.
pub struct Output<'a> {
    /// The file or folder to make.
    pub location: &'a Location,
    /// Whether it is a file or a folder.
    pub kind: EntryKind,
    /// Whether earlier output may be replaced.
    pub force: bool,
    /// What the job reads. None of it is ever replaced.
    pub inputs: &'a [Location],
    /// Tells the entries of a folder that are earlier output from a user's other files, which a
    /// mistyped `--force` must not remove. It is asked about what is in the folders that it accepts
    /// too, with names like `outer/inner`.
    pub is_earlier_output: &'a dyn Fn(&Entry) -> bool,
}

impl Output<'_> {
    /// Starts writing, once [`check`](Self::check) has passed.
    pub fn stage(&self) -> Result<Box<dyn Stage>> {
        let replace = self.check()?;
        self.location.backend.stage(&self.location.path, self.kind, replace)
    }

    /// Fails unless the output may be written. Returns whether that replaces something.
    pub fn check(&self) -> Result<bool> {
        if self.location.backend.is_read_only() {
            return Err(StorageError::ReadOnly { path: self.location.to_string() }.into());
        }
        let Some(found) = self.location.kind()? else { return self.check_no_file_above().map(|()| false) };
        self.check_inputs_survive()?;
        let path = self.location.to_string();
        let entries = match (found, self.kind) {
            (EntryKind::Folder, EntryKind::Folder) => Some(self.location.list_even_if_unfinished()?),
            (EntryKind::File, EntryKind::File) => None,
            (EntryKind::Folder, _) => {
                return Err(StorageError::Irreplaceable { path, what: "a folder" }.into());
            }
            (EntryKind::File, _) => {
                return Err(StorageError::IsAFile { path }.into());
            }
        };
        if entries.as_ref().is_some_and(Vec::is_empty) {
            return Ok(false);
        }
        if !self.force {
            return Err(StorageError::Exists { path }.into());
        }
        let mut foreign = Vec::new();
        self.find_foreign("", entries.unwrap_or_default(), &mut foreign)?;
        if foreign.is_empty() {
            Ok(true)
        } else {
            Err(StorageError::NotOurs { path, entries: foreign }.into())
        }
    }

    fn find_foreign(&self, prefix: &str, entries: Vec<Entry>, foreign: &mut Vec<String>) -> Result<()> {
        for Entry { name, kind } in entries.into_iter().filter(|entry| !is_litter(&entry.name)) {
            let entry = Entry { name: format!("{prefix}{name}"), kind };
            if !(self.is_earlier_output)(&entry) {
                foreign.push(entry.name);
            } else if kind == EntryKind::Folder {
                let inside = self.location.join(&entry.name).list_even_if_unfinished()?;
                self.find_foreign(&format!("{}/", entry.name), inside, foreign)?;
            }
        }
        Ok(())
    }

    /// An object store would take the output, but no listing of the file above could lead to it.
    fn check_no_file_above(&self) -> Result<()> {
        let Location { backend, path } = self.location;
        for above in path.ancestors().skip(1) {
            match backend.kind(above) {
                Ok(None) => {}
                Ok(Some(EntryKind::File)) => {
                    return Err(StorageError::IsAFile { path: backend.show(above) }.into());
                }
                // A writer may have no right to look outside its own prefix.
                Ok(Some(EntryKind::Folder)) | Err(_) => break,
            }
        }
        Ok(())
    }

    fn check_inputs_survive(&self) -> Result<()> {
        let identities = |location: &Location| location.backend.identities(&location.path);
        let outputs = identities(self.location);
        let is_inside = |input: &String| outputs.iter().any(|output| Path::new(input).starts_with(output));
        match self.inputs.iter().find(|input| identities(input).iter().any(is_inside)) {
            Some(input) => Err(StorageError::OutputIsInput {
                output: self.location.to_string(),
                input: input.to_string(),
            }
            .into()),
            None => Ok(()),
        }
    }
}

/// What file browsers and killed runs leave behind.
fn is_litter(name: &str) -> bool {
    name == ".DS_Store" || name.starts_with("._") || name.starts_with(crate::local::STAGE_PREFIX)
}
