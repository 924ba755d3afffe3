//! Which saves of a folder can be restored, and in what order.

use std::collections::{BTreeSet, HashSet};

use serde::Deserialize;
use weightplane_base::Result;
use weightplane_checkpoint::Kind;
use weightplane_formats::json;
use weightplane_storage::{Location, TEXT_LIMIT};

use super::ImportOptions;
use crate::RecsdkError;
use crate::layout::{DELTA_TIME, INDEX, SSD_PREFIX, Save, USUAL_NAME};

#[derive(Deserialize)]
struct IndexEntry {
    #[serde(rename = "type")]
    kind: Kind,
    global_step: u64,
}

pub(super) struct History {
    pub(super) name: String,
    /// By step. The first is a base, and each delta builds on the save before it.
    pub(super) saves: Vec<Save>,
    pub(super) skipped: Vec<String>,
    pub(super) left_out: BTreeSet<String>,
}

impl History {
    pub(super) fn read(folder: &Location, options: &ImportOptions) -> Result<Self> {
        let entries: Vec<_> = folder.list()?.into_iter().map(|entry| entry.name).collect();
        let name = choose_name(folder, &entries, options)?;
        let mut history = Self { name, saves: Vec::new(), skipped: Vec::new(), left_out: BTreeSet::new() };
        let mut present = Vec::new();
        for entry in &entries {
            match Save::parse(entry) {
                Some((name, save)) if name == history.name => present.push(save),
                _ if [INDEX, DELTA_TIME].contains(&&**entry) || entry.starts_with(SSD_PREFIX) => {}
                _ => drop(history.left_out.insert(entry.clone())),
            }
        }
        // Of two saves of one step, the base has all that the delta has.
        present.sort_by_key(|save| (save.step, save.kind == Kind::Base));
        let has_index = !options.ignore_index && entries.iter().any(|entry| entry == INDEX);
        let made = if has_index { read_index(&folder.join(INDEX))? } else { present.clone() };
        let listed: HashSet<_> = made.iter().map(|save| save.folder(&history.name)).collect();
        for &save in &present {
            if !listed.contains(&save.folder(&history.name)) {
                history.skip(save, &format!("{INDEX} does not list it; see --ignore-index"));
            }
        }
        let line = history.last_run(made);
        history.keep_whole(folder, &line, &entries, options.step)?;
        Ok(history)
    }

    fn skip(&mut self, save: Save, why: &str) {
        self.skipped.push(format!("{}: {why}", save.folder(&self.name)));
    }

    /// A step that does not rise shows a rollback. The saves from that step on were abandoned.
    fn last_run(&mut self, made: Vec<Save>) -> Vec<Save> {
        let mut line = Vec::<Save>::new();
        for save in made {
            for abandoned in line.split_off(line.partition_point(|earlier| earlier.step < save.step)) {
                self.skip(abandoned, &format!("a later save of step {} superseded it", save.step));
            }
            line.push(save);
        }
        line
    }

    /// Takes the saves of `line` whose whole chains are among `entries`. The last one wanted must be one.
    fn keep_whole(
        &mut self,
        folder: &Location,
        line: &[Save],
        entries: &[String],
        step: Option<u64>,
    ) -> Result<()> {
        let wanted = match step {
            Some(step) => {
                let end = line.iter().position(|save| save.step == step).ok_or_else(|| {
                    let steps = line.iter().map(|save| save.step).collect();
                    RecsdkError::NoSuchStep { folder: folder.to_string(), step, steps }
                })?;
                &line[line[..=end].iter().rposition(|save| save.kind == Kind::Base).unwrap_or(0)..=end]
            }
            None => line,
        };
        let mut gap = Some("there is no base before it".to_owned());
        for &save in wanted {
            let own = save.folder(&self.name);
            if entries.binary_search(&own).is_err() {
                gap = Some(format!("{own} has been deleted"));
            } else if save.kind == Kind::Base {
                gap = None;
            }
            match &gap {
                Some(why) => self.skip(save, why),
                None => self.saves.push(save),
            }
        }
        match (wanted.last(), gap) {
            (None, _) => {
                Err(RecsdkError::damaged(folder.join(INDEX), "it lists no saves; see --ignore-index".into()))
            }
            (Some(last), Some(why)) => {
                Err(RecsdkError::BrokenChain { folder: folder.to_string(), step: last.step, why }.into())
            }
            _ => Ok(()),
        }
    }
}

fn choose_name(folder: &Location, entries: &[String], options: &ImportOptions) -> Result<String> {
    let is_wanted = |name: &String| options.name.as_ref().is_none_or(|wanted| wanted == name);
    let names: BTreeSet<_> =
        entries.iter().filter_map(|entry| Some(Save::parse(entry)?.0.to_owned())).filter(is_wanted).collect();
    let (mut names, folder) = (Vec::from_iter(names), folder.to_string());
    if names.len() > 1 {
        return Err(RecsdkError::SeveralNames { folder, names }.into());
    }
    let name = options.name.as_deref().unwrap_or(USUAL_NAME).into();
    names.pop().ok_or_else(|| RecsdkError::NoSaves { folder, name }.into())
}

fn read_index(file: &Location) -> Result<Vec<Save>> {
    let text = file.open()?.read_text(TEXT_LIMIT)?;
    let entries: Vec<IndexEntry> = json::parse(text.as_bytes(), &file.to_string(), "RecSDK index")?;
    Ok(entries.into_iter().map(|entry| Save { step: entry.global_step, kind: entry.kind }).collect())
}
