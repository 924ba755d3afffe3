//! Messages of any length on a board whose values are limited, as those of torch's store are to 8 MiB.

use weightplane_base::Result;
use weightplane_plan::Coordinator;

use crate::CheckpointError;

const PIECE_BYTES: usize = 4 << 20;

/// A message that is on the board: its key, and the number of pieces after the first.
pub(crate) struct Posted(String, u32);

impl Posted {
    /// The first piece, which starts with the number of the others, is posted last.
    pub(crate) fn new(board: &dyn Coordinator, key: String, message: &[u8]) -> Result<Self> {
        let (first, rest) = message.split_at(message.len().min(PIECE_BYTES));
        let posted = Self(key, rest.len().div_ceil(PIECE_BYTES) as u32);
        posted.later_keys().zip(rest.chunks(PIECE_BYTES)).try_for_each(|(key, it)| board.post(&key, it))?;
        board.post(&posted.0, &[&posted.1.to_le_bytes(), first].concat())?;
        Ok(posted)
    }

    /// The message at `key` and its bytes, if it is there.
    pub(crate) fn fetch(board: &dyn Coordinator, key: &str) -> Result<Option<(Self, Vec<u8>)>> {
        let Some(first) = board.fetch(key)? else { return Ok(None) };
        let (count, first) = first.split_first_chunk().ok_or_else(|| lost(key))?;
        let (posted, mut message) = (Self(key.into(), u32::from_le_bytes(*count)), first.to_vec());
        for key in posted.later_keys() {
            message.extend(board.fetch(&key)?.ok_or_else(|| lost(&key))?);
        }
        Ok(Some((posted, message)))
    }

    pub(crate) fn remove(&self, board: &dyn Coordinator) -> Result<()> {
        self.later_keys().try_for_each(|key| board.remove(&key))?;
        board.remove(&self.0)
    }

    fn later_keys(&self) -> impl Iterator<Item = String> {
        (1..=self.1).map(|piece| format!("{}+{piece}", self.0))
    }
}

pub(crate) fn lost(key: &str) -> weightplane_base::Error {
    CheckpointError::System { what: "hear the other ranks", cause: format!("the message {key:?} is gone") }
        .into()
}
