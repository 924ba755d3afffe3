//! Says which steps are whole.

use std::collections::HashMap;

use serde::Serialize;
use weightplane_base::{Control, ErrorKind, Result};
use weightplane_plan::PlanError;
use weightplane_storage::StorageError;

use crate::manifest::blocks_of;
use crate::{Body, CheckpointError, Checkpoints, Item, Version};

/// What was found of one kept version.
#[derive(Clone, Debug, Serialize)]
pub struct StepHealth {
    /// The step, unless its commit cannot be read.
    pub step: Option<u64>,
    /// What is wrong with it. `None` if it is whole.
    pub fault: Option<String>,
}

impl Checkpoints {
    /// Reads every file of every kept version, once, and checks it.
    pub fn verify(&self, control: &Control) -> Result<Vec<StepHealth>> {
        let log = &self.store.log;
        let (head, unreadable) = match log.head() {
            // The commit before still says what else there is.
            Err(error) if error.kind() == ErrorKind::Corrupt => {
                let earlier = log.numbers()?.into_iter().rev().find_map(|number| log.read(number).ok());
                (earlier.unwrap_or_default(), Some(StepHealth { step: None, fault: Some(error.to_string()) }))
            }
            head => (head?, None),
        };
        let (mut report, mut faults) = (Vec::new(), HashMap::new());
        for record in log.records(&head.line(), control)? {
            let step = record.as_ref().ok().map(|record| record.step);
            let fault = match record.and_then(|record| Version::open(&log.root, record)) {
                Ok(version) => version.first_fault(&mut faults, control),
                Err(error) => Some(error.to_string()),
            };
            control.check()?;
            report.push(StepHealth { step, fault });
        }
        report.extend(unreadable);
        Ok(report)
    }
}

impl Version {
    /// `faults` has what was found of the files checked so far. Of several copies, one must be here.
    fn first_fault(&self, faults: &mut HashMap<String, Option<String>>, control: &Control) -> Option<String> {
        let (manifest, opener) = (&self.manifest, self.opener());
        let phase = control.phase(&format!("verifying step {}", self.record.step), self.record.total_bytes);
        for (name, file) in &manifest.files {
            let check = || {
                let error = self
                    .opener()
                    .open(name)
                    .and_then(|blob| blob.map_or(Ok(()), |blob| blob.check_unread(control)))
                    .err()?;
                let damage = if let Some(StorageError::Checksum { start, end, .. }) = error.downcast_ref() {
                    *start..*end
                } else {
                    0..u64::MAX
                };
                let item = manifest.items.iter().find(|item| self.lies_in(item, name, &damage));
                Some(match item {
                    Some(item) => PlanError::InTensor { tensor: item.name(), cause: error }.to_string(),
                    None => error.to_string(),
                })
            };
            if let Some(fault) = faults.entry(name.clone()).or_insert_with(check) {
                return Some(fault.clone());
            }
            phase.advance(file.stored_bytes());
        }
        manifest.items.iter().find_map(|item| match &item.body {
            Body::Table(chain) => {
                let error = chain
                    .layers
                    .iter()
                    .flatten()
                    .find_map(|segment| opener.first(segment.files.iter()).err())?;
                Some(CheckpointError::in_table(&item.name())(error).to_string())
            }
            _ => {
                let copies = blocks_of(item).iter().flat_map(|block| manifest.files_of(&block.digest));
                let cause = copies.into_iter().find_map(|copies| opener.first(copies.into_iter()).err())?;
                Some(PlanError::InTensor { tensor: item.name(), cause }.to_string())
            }
        })
    }

    fn lies_in(&self, item: &Item, file: &str, bytes: &std::ops::Range<u64>) -> bool {
        match &item.body {
            Body::Value(_) => false,
            Body::Table(chain) => {
                chain.layers.iter().flatten().flat_map(|segment| &segment.files).any(|name| name == file)
            }
            Body::Tensor { dtype, blocks, .. } => blocks.iter().any(|block| {
                let len = dtype.byte_len(&block.shape).unwrap_or_default();
                let (base, links) = self.manifest.chain_of(&block.digest);
                let mut places = self.manifest.blocks[base].iter();
                links.iter().any(|link| self.manifest.patch_files[link.0] == file)
                    || places.any(|place| {
                        place.file == file
                            && place.offset < bytes.end
                            && bytes.start < place.offset.saturating_add(len)
                    })
            }),
        }
    }
}
