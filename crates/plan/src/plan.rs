use weightplane_base::Result;
use weightplane_tensor::{Piece, Shape};

use crate::source::copies_for;
use crate::{Catalog, Signature};

/// A piece that some worker or file should get.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Wanted {
    /// The tensor's position in the catalog.
    pub tensor: usize,
    /// The piece of it.
    pub piece: Piece,
    /// The piece's packed size.
    pub bytes: u64,
}

impl Wanted {
    /// A whole tensor.
    pub fn whole(catalog: &Catalog, tensor: usize) -> Self {
        Self { tensor, piece: Piece::WHOLE, bytes: catalog.tensors[tensor].bytes }
    }

    /// Every tensor, whole.
    pub fn everything(catalog: &Catalog) -> Vec<Self> {
        (0..catalog.tensors.len()).map(|tensor| Self::whole(catalog, tensor)).collect()
    }

    /// A `piece` that fits the tensor. Fails if it cannot be cut out in whole bytes.
    pub fn piece(catalog: &Catalog, tensor: usize, piece: Piece) -> Result<Self> {
        let info = &catalog.tensors[tensor];
        let mut bytes = 0;
        copies_for(info, (&piece, 0..u64::MAX), (&Piece::WHOLE, None), |copy| {
            bytes = copy.write_range().end.max(bytes);
        })?;
        Ok(Self { tensor, piece, bytes })
    }

    /// The piece's packed shape.
    pub fn shape(&self, catalog: &Catalog) -> Shape {
        self.piece.shape(&catalog.tensors[self.tensor].shape)
    }

    /// The name, dtype and shape of the packed piece.
    pub fn signature<'a>(&self, catalog: &'a Catalog) -> Signature<'a> {
        let info = &catalog.tensors[self.tensor];
        Signature { name: &info.name, dtype: info.dtype, shape: self.shape(catalog) }
    }
}

/// What fills part of a stream.
#[derive(Clone, Debug)]
pub enum Content {
    /// Fixed bytes, such as a header.
    Bytes(Vec<u8>),
    /// A packed piece.
    Piece(Wanted),
}

/// Some content at its place in a stream.
#[derive(Clone, Debug)]
pub struct Span {
    /// Its first byte in the stream.
    pub offset: u64,
    /// The content.
    pub content: Content,
}

impl Span {
    /// The byte after its last.
    pub fn end(&self) -> u64 {
        self.offset.saturating_add(match &self.content {
            Content::Bytes(bytes) => bytes.len() as u64,
            Content::Piece(wanted) => wanted.bytes,
        })
    }
}

/// The bytes of one output: a file, or a stretch of memory. Gaps between spans are zeros.
#[derive(Clone, Debug, Default)]
pub struct Stream {
    spans: Vec<Span>,
}

impl Stream {
    /// An empty stream with room for `spans`.
    pub fn with_capacity(spans: usize) -> Self {
        Self { spans: Vec::with_capacity(spans) }
    }

    /// Appends `content` at the next multiple of `align`, and returns that offset.
    pub fn push(&mut self, content: Content, align: u64) -> u64 {
        let offset = self.size().checked_next_multiple_of(align).unwrap_or(u64::MAX);
        self.spans.push(Span { offset, content });
        offset
    }

    /// The length in bytes.
    pub fn size(&self) -> u64 {
        self.spans.last().map_or(0, Span::end)
    }

    /// The spans, in order.
    pub fn spans(&self) -> &[Span] {
        &self.spans
    }

    /// The pieces, in order, each with its offset.
    pub fn pieces(&self) -> impl Iterator<Item = (u64, &Wanted)> {
        self.spans.iter().filter_map(|span| match &span.content {
            Content::Piece(wanted) => Some((span.offset, wanted)),
            Content::Bytes(_) => None,
        })
    }
}

impl Extend<Wanted> for Stream {
    /// Appends the pieces end to end.
    fn extend<I: IntoIterator<Item = Wanted>>(&mut self, pieces: I) {
        for wanted in pieces {
            self.push(Content::Piece(wanted), 1);
        }
    }
}

impl FromIterator<Wanted> for Stream {
    fn from_iter<I: IntoIterator<Item = Wanted>>(pieces: I) -> Self {
        let pieces = pieces.into_iter();
        let mut stream = Self::with_capacity(pieces.size_hint().0);
        stream.extend(pieces);
        stream
    }
}

/// What a job writes, as plain data.
#[derive(Clone, Debug)]
pub struct Plan {
    /// The outputs.
    pub streams: Vec<Stream>,
    /// How many neighbouring streams cut up the same tensors, as the ranks of one stage do. They
    /// advance together, so that the source is read once for all of them.
    pub abreast: usize,
}

impl Plan {
    /// Streams that share nothing.
    pub fn new(streams: Vec<Stream>) -> Self {
        Self { streams, abreast: 1 }
    }

    /// The size of all streams.
    pub fn size(&self) -> u64 {
        self.streams.iter().fold(0, |sum, stream| sum.saturating_add(stream.size()))
    }
}
