//! Python's pickle, read as data. A call in a pickle becomes a record of what would be called with
//! what; nothing is imported or run.

mod emit;
mod opcode;
mod parse;
mod plain;

use std::ops::Range;

pub(crate) use emit::Emitter;

/// A position in [`Pickle::nodes`].
type Id = u32;

/// One value. It refers to others by position, so a deep or cyclic pickle needs no care to drop.
enum Node<'a> {
    None,
    Bool(bool),
    Int(i128),
    Float(f64),
    Str(&'a str),
    /// Something that no format here looks into, by what it is.
    Opaque(&'static str),
    /// A class, function or constant.
    Global {
        module: Id,
        name: Id,
    },
    /// A range of [`Pickle::tuple_items`].
    Tuple(Range<usize>),
    List(Vec<Id>),
    /// Keys and values in turn.
    Dict(Vec<Id>),
    /// A reference to something outside the pickle.
    Persistent(Id),
    /// The result of a call. `contents` is the list or dict of what was put in it, as in a subclass.
    Object {
        callable: Id,
        args: Id,
        state: Option<Id>,
        contents: Option<Id>,
    },
}

/// A parsed pickle, which borrows its strings from the bytes.
pub(crate) struct Pickle<'a> {
    nodes: Vec<Node<'a>>,
    tuple_items: Vec<Id>,
    root: Id,
    /// How many bytes it took.
    pub(crate) len: u64,
}

impl Pickle<'_> {
    /// What was pickled.
    pub(crate) fn root(&self) -> Value<'_> {
        Value { pickle: self, id: self.root }
    }

    /// Every value, wherever it is.
    pub(crate) fn values(&self) -> impl ExactSizeIterator<Item = Value<'_>> {
        (0..self.nodes.len() as Id).map(|id| Value { pickle: self, id })
    }
}

/// A value in a [`Pickle`]. Each accessor gives `None` for a value of another kind.
#[derive(Clone, Copy)]
pub(crate) struct Value<'a> {
    pickle: &'a Pickle<'a>,
    id: Id,
}

impl<'a> Value<'a> {
    fn node(self) -> &'a Node<'a> {
        &self.pickle.nodes[self.id as usize]
    }

    fn other(self, id: Id) -> Self {
        Self { id, ..self }
    }

    /// The list or dict that a subclass of one holds, or else the value's own node.
    fn contents(self) -> &'a Node<'a> {
        match self.node() {
            Node::Object { contents: Some(contents), .. } => self.other(*contents).node(),
            node => node,
        }
    }

    /// The same for every mention of one object.
    pub(crate) fn identity(self) -> u32 {
        self.id
    }

    pub(crate) fn is_none(self) -> bool {
        matches!(self.node(), Node::None)
    }

    pub(crate) fn bool(self) -> Option<bool> {
        if let Node::Bool(value) = self.node() { Some(*value) } else { None }
    }

    pub(crate) fn int(self) -> Option<i128> {
        if let Node::Int(value) = self.node() { Some(*value) } else { None }
    }

    pub(crate) fn uint(self) -> Option<u64> {
        self.int()?.try_into().ok()
    }

    pub(crate) fn str(self) -> Option<&'a str> {
        if let Node::Str(text) = self.node() { Some(text) } else { None }
    }

    /// The module and name of a class, function or constant.
    pub(crate) fn global(self) -> Option<(&'a str, &'a str)> {
        let Node::Global { module, name } = self.node() else { return None };
        self.other(*module).str().zip(self.other(*name).str())
    }

    /// The id of something kept outside the pickle.
    pub(crate) fn persistent_id(self) -> Option<Self> {
        if let Node::Persistent(id) = self.node() { Some(self.other(*id)) } else { None }
    }

    /// The class or function that would make this object, and the tuple of its arguments.
    pub(crate) fn call(self) -> Option<(Self, Self)> {
        let Node::Object { callable, args, .. } = self.node() else { return None };
        Some((self.other(*callable), self.other(*args)))
    }

    /// An object's attributes, most often as a dict.
    pub(crate) fn state(self) -> Option<Self> {
        if let Node::Object { state, .. } = self.node() { state.map(|id| self.other(id)) } else { None }
    }

    /// The items of a tuple or list.
    pub(crate) fn items(self) -> Option<impl ExactSizeIterator<Item = Self>> {
        let ids = match self.contents() {
            Node::Tuple(range) => &self.pickle.tuple_items[range.clone()],
            Node::List(ids) => ids,
            _ => return None,
        };
        Some(ids.iter().map(move |&id| self.other(id)))
    }

    /// One item of a tuple or list.
    pub(crate) fn item(self, index: usize) -> Option<Self> {
        self.items()?.nth(index)
    }

    /// The keys and values of a dict.
    pub(crate) fn pairs(self) -> Option<impl ExactSizeIterator<Item = (Self, Self)>> {
        let Node::Dict(ids) = self.contents() else { return None };
        Some(ids.chunks_exact(2).map(move |pair| (self.other(pair[0]), self.other(pair[1]))))
    }

    /// A field of a dict that serves as a record. The search is short, as one huge dict could be
    /// shared by any number of objects.
    pub(crate) fn field(self, name: &str) -> Option<Self> {
        const MAX_FIELDS: usize = 32;
        self.pairs()?.take(MAX_FIELDS).find(|(key, _)| key.str() == Some(name)).map(|(_, value)| value)
    }

    /// What this is, unless it is one of Python's plain types.
    pub(crate) fn kind(self) -> Option<String> {
        let dotted = |value: Self| value.global().map(|(module, name)| format!("{module}.{name}"));
        match self.node() {
            Node::Opaque(what) => Some((*what).into()),
            Node::Persistent(_) => Some("a bare storage".into()),
            Node::Global { .. } => dotted(self),
            Node::Object { callable, .. } => dotted(self.other(*callable)).or(Some("an object".into())),
            _ => None,
        }
    }
}
