//! Lays out an archive as a stream. A zip library wants to be handed the data in order; here the
//! executor fills it in from many threads, and the CRCs are left blank for a sink to fill.

use weightplane_plan::{Content, Stream};

use super::{ALIGN, CrcFields, LOCAL_HEADER_LEN, MAGIC};

/// The version of the specification that brought zip64.
const VERSION: u16 = 45;
/// The CRC and sizes follow the data, and names are UTF-8.
const FLAGS: u16 = 1 << 3 | 1 << 11;
const STORED: u16 = 0;
/// Midnight on 1 January 1980, the first moment that the format has.
const TIME_AND_DATE: u32 = 0x0021_0000;
const ZIP64_FIELD: u16 = 1;
/// The tag that torch gives its padding.
const PADDING_FIELD: &[u8] = b"FB";
/// In a 32-bit field, says that the value is in the zip64 field.
const SEE_ZIP64: u64 = u32::MAX as u64;

/// Appends integers, each in its own width.
macro_rules! put {
    ($out:expr, $($value:expr),+) => {{ $($out.extend($value.to_le_bytes());)+ }};
}

/// An archive being laid out.
#[derive(Default)]
pub(crate) struct Layout {
    stream: Stream,
    /// What comes next in the stream: the last entry's descriptor.
    pending: Vec<u8>,
    directory: Vec<u8>,
    /// Where in the directory each entry's CRC goes.
    directory_crcs: Vec<u64>,
    fields: CrcFields,
}

impl Layout {
    fn position(&self) -> u64 {
        self.stream.size().saturating_add(self.pending.len() as u64)
    }

    /// Adds an entry with a short `name`.
    pub(crate) fn add(&mut self, name: &str, content: Content) {
        let len = match &content {
            Content::Bytes(bytes) => bytes.len() as u64,
            Content::Piece(wanted) => wanted.bytes,
        };
        let header = self.position();
        self.add_local_header(name, len);
        self.stream.push(Content::Bytes(std::mem::take(&mut self.pending)), 1);
        let start = self.stream.push(content, 1);
        let entry = self.fields.add_entry(start..self.stream.size());

        self.pending.extend(b"PK\x07\x08");
        self.fields.add_field(self.position(), entry);
        if len >= SEE_ZIP64 {
            put!(self.pending, 0u32, len, len);
        } else {
            put!(self.pending, 0u32, len as u32, len as u32);
        }
        self.add_record(name, header, len);
    }

    fn add_local_header(&mut self, name: &str, len: u64) {
        // With a descriptor the sizes here are zero, but the zip64 field says how wide it is.
        let (zip64, size) = if len >= SEE_ZIP64 { (zip64_field(&[0, 0]), u32::MAX) } else { (Vec::new(), 0) };
        let unpadded = self.position() % ALIGN + LOCAL_HEADER_LEN + (name.len() + zip64.len() + 4) as u64;
        let padding = (unpadded.next_multiple_of(ALIGN) - unpadded) as usize;
        let out = &mut self.pending;
        out.extend(MAGIC);
        put!(out, VERSION, FLAGS, STORED, TIME_AND_DATE, 0u32, size, size);
        put!(out, name.len() as u16, (zip64.len() + 4 + padding) as u16);
        out.extend(name.as_bytes().iter().chain(&zip64).chain(PADDING_FIELD));
        put!(out, padding as u16);
        out.resize(out.len() + padding, 0);
    }

    fn add_record(&mut self, name: &str, header: u64, len: u64) {
        let wide: Vec<_> = [len, len, header].into_iter().filter(|&value| value >= SEE_ZIP64).collect();
        let zip64 = if wide.is_empty() { Vec::new() } else { zip64_field(&wide) };
        let out = &mut self.directory;
        out.extend(b"PK\x01\x02");
        put!(out, VERSION, VERSION, FLAGS, STORED, TIME_AND_DATE);
        self.directory_crcs.push(out.len() as u64);
        put!(out, 0u32, narrow(len), narrow(len), name.len() as u16, zip64.len() as u16);
        // No comment, the first disk, and no attributes.
        put!(out, 0u16, 0u16, 0u16, 0u32, narrow(header));
        out.extend(name.as_bytes().iter().chain(&zip64));
    }

    /// Adds the directory and the end records.
    pub(crate) fn finish(mut self) -> (Stream, CrcFields) {
        let (start, len) = (self.position(), self.directory.len() as u64);
        let count = self.directory_crcs.len() as u64;
        for (entry, offset) in self.directory_crcs.into_iter().enumerate() {
            self.fields.add_field(start.saturating_add(offset), entry);
        }
        let mut out = self.pending;
        out.append(&mut self.directory);
        out.extend(b"PK\x06\x06");
        put!(out, 44u64, VERSION, VERSION, 0u32, 0u32, count, count, len, start);
        out.extend(b"PK\x06\x07");
        put!(out, 0u32, start.saturating_add(len), 1u32);
        out.extend(b"PK\x05\x06");
        let count = u16::try_from(count).unwrap_or(u16::MAX);
        put!(out, 0u16, 0u16, count, count, narrow(len), narrow(start), 0u16);
        self.stream.push(Content::Bytes(out), 1);
        (self.stream, self.fields)
    }
}

fn narrow(value: u64) -> u32 {
    value.min(SEE_ZIP64) as u32
}

fn zip64_field(values: &[u64]) -> Vec<u8> {
    let mut field = Vec::new();
    put!(field, ZIP64_FIELD, 8 * values.len() as u16);
    field.extend(values.iter().flat_map(|value| value.to_le_bytes()));
    field
}
