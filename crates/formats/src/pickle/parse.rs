//! The pickle machine. It has no recursion, and each instruction adds a bounded amount of memory.

use weightplane_base::Result;

use super::opcode::*;
use super::{Id, Node, Pickle, Value};
use crate::{TorchError, limits};

impl<'a> Pickle<'a> {
    /// Parses the pickle at the start of `bytes`, which come from the file `path`.
    pub(crate) fn parse(bytes: &'a [u8], path: &str) -> Result<Self> {
        Self::parse_if_whole(bytes, path)?.ok_or_else(|| TorchError::CutOff { path: path.into() }.into())
    }

    /// As [`parse`](Self::parse), but `None` if the pickle goes on past `bytes`.
    pub(crate) fn parse_if_whole(bytes: &'a [u8], path: &str) -> Result<Option<Self>> {
        let pickle = Pickle { nodes: Vec::new(), tuple_items: Vec::new(), root: 0, len: 0 };
        let mut machine =
            Machine { rest: bytes, pickle, stack: Vec::new(), marks: Vec::new(), memo: Vec::new(), steps: 0 };
        loop {
            machine.steps += 1;
            limits::PICKLE_STEPS.check(path, machine.steps)?;
            limits::PICKLE_VALUES.check(path, machine.pickle.nodes.len() as u64)?;
            limits::PICKLE_STACK.check(path, (machine.stack.len() + machine.marks.len()) as u64)?;
            let offset = (bytes.len() - machine.rest.len()) as u64;
            match machine.step() {
                Ok(()) => {}
                Err(Halt::Stop(root)) => return Ok(Some(Pickle { root, len: offset + 1, ..machine.pickle })),
                Err(Halt::OutOfBytes) => return Ok(None),
                Err(Halt::Malformed(cause)) => {
                    return Err(TorchError::Pickle { path: path.into(), offset, cause }.into());
                }
            }
        }
    }
}

enum Halt {
    Stop(Id),
    OutOfBytes,
    Malformed(&'static str),
}

type Step<T = ()> = Result<T, Halt>;

const UNDERFLOW: Halt = Halt::Malformed("an instruction lacks its operands");

struct Machine<'a> {
    rest: &'a [u8],
    pickle: Pickle<'a>,
    stack: Vec<Id>,
    /// The height of the stack at each open mark.
    marks: Vec<usize>,
    memo: Vec<Option<Id>>,
    steps: u64,
}

impl<'a> Machine<'a> {
    fn step(&mut self) -> Step {
        let opcode = self.take(1)?[0];
        let node = match opcode {
            NONE => Node::None,
            NEWTRUE | NEWFALSE => Node::Bool(opcode == NEWTRUE),
            BININT1 => Node::Int(self.uint(1)?.into()),
            BININT2 => Node::Int(self.uint(2)?.into()),
            BININT => signed(self.take(4)?),
            LONG1 => signed(self.counted(1)?),
            LONG4 => signed(self.counted(4)?),
            // Python 2 wrote integers past 32 bits as text, in every protocol.
            INT => Node::Int(self.line()?.parse().map_err(|_| Halt::Malformed("an integer is not one"))?),
            BINFLOAT => Node::Float(f64::from_bits(self.uint(8)?.swap_bytes())),
            SHORT_BINUNICODE | SHORT_BINSTRING => text(self.counted(1)?),
            BINUNICODE | BINSTRING => text(self.counted(4)?),
            BINUNICODE8 => text(self.counted(8)?),
            SHORT_BINBYTES => self.counted(1).and(Ok(Node::Opaque("bytes")))?,
            BINBYTES => self.counted(4).and(Ok(Node::Opaque("bytes")))?,
            BINBYTES8 | BYTEARRAY8 => self.counted(8).and(Ok(Node::Opaque("bytes")))?,
            EXT1..=EXT4 => self.take(1 << (opcode - EXT1)).and(Ok(Node::Opaque("a registered class")))?,
            EMPTY_LIST => Node::List(Vec::new()),
            EMPTY_DICT => Node::Dict(Vec::new()),
            EMPTY_SET => Node::Opaque("a set"),
            FROZENSET => self.drop_to_mark().and(Ok(Node::Opaque("a set")))?,
            EMPTY_TUPLE => Node::Tuple(0..0),
            TUPLE1..=TUPLE3 => self.tuple(self.below_top(usize::from(opcode - TUPLE1) + 1)?),
            TUPLE => self.close_mark().map(|first| self.tuple(first))?,
            GLOBAL => {
                let (module, name) = (Node::Str(self.line()?), Node::Str(self.line()?));
                let (module, name) = (self.add(module), self.add(name));
                self.global(module, name)?
            }
            STACK_GLOBAL => self.pop().and_then(|[module, name]| self.global(module, name))?,
            BINPERSID => self.pop().map(|[id]| Node::Persistent(id))?,
            REDUCE | NEWOBJ => self.pop().and_then(|[callable, args]| self.call(callable, args))?,
            NEWOBJ_EX => self.pop().and_then(|[callable, args, _keywords]| self.call(callable, args))?,
            OBJ => {
                let first = self.close_mark()?;
                let args = self.tuple((first + 1).min(self.stack.len()));
                let ([class], args) = (self.pop()?, self.add(args));
                self.call(class, args)?
            }
            _ => return self.step_in_place(opcode),
        };
        let id = self.add(node);
        self.stack.push(id);
        Ok(())
    }

    /// The instructions that make no new value.
    fn step_in_place(&mut self, opcode: u8) -> Step {
        match opcode {
            PROTO if self.uint(1)? > 5 => Err(Halt::Malformed("its protocol is newer than 5")),
            PROTO => Ok(()),
            FRAME => self.take(8).map(drop),
            STOP => self.pop().and_then(|[root]| Err(Halt::Stop(root))),
            MARK => {
                self.marks.push(self.stack.len());
                Ok(())
            }
            POP => self.pop::<1>().map(drop),
            POP_MARK | ADDITEMS => self.drop_to_mark(),
            DUP => self.top().map(|top| self.stack.push(top)),
            MEMOIZE => self.remember(self.memo.len() as u64),
            BINPUT => self.uint(1).and_then(|slot| self.remember(slot)),
            LONG_BINPUT => self.uint(4).and_then(|slot| self.remember(slot)),
            BINGET => self.uint(1).and_then(|slot| self.recall(slot)),
            LONG_BINGET => self.uint(4).and_then(|slot| self.recall(slot)),
            APPEND => self.fill(self.below_top(1)?, false),
            SETITEM => self.fill(self.below_top(2)?, true),
            APPENDS | SETITEMS => self.close_mark().and_then(|first| self.fill(first, opcode == SETITEMS)),
            BUILD => self.build(),
            _ => Err(Halt::Malformed("an instruction is not one of protocols 2 to 5")),
        }
    }

    fn take(&mut self, len: u64) -> Step<&'a [u8]> {
        self.rest.split_off(..usize::try_from(len).unwrap_or(usize::MAX)).ok_or(Halt::OutOfBytes)
    }

    fn uint(&mut self, width: u64) -> Step<u64> {
        Ok(self.take(width)?.iter().rev().fold(0, |value, &byte| value << 8 | u64::from(byte)))
    }

    /// Bytes that follow their own length.
    fn counted(&mut self, width: u64) -> Step<&'a [u8]> {
        self.uint(width).and_then(|len| self.take(len))
    }

    fn line(&mut self) -> Step<&'a str> {
        let len = self.rest.iter().position(|&byte| byte == b'\n').ok_or(Halt::OutOfBytes)?;
        str::from_utf8(&self.take(len as u64 + 1)?[..len]).map_err(|_| Halt::Malformed("a name is not UTF-8"))
    }

    fn add(&mut self, node: Node<'a>) -> Id {
        self.pickle.nodes.push(node);
        (self.pickle.nodes.len() - 1) as Id
    }

    fn value(&self, id: Id) -> Value<'_> {
        Value { pickle: &self.pickle, id }
    }

    /// Where the top `count` values start. They must lie above the last mark.
    fn below_top(&self, count: usize) -> Step<usize> {
        let floor = self.marks.last().copied().unwrap_or_default();
        self.stack.len().checked_sub(count).filter(|&first| first >= floor).ok_or(UNDERFLOW)
    }

    fn top(&self) -> Step<Id> {
        Ok(self.stack[self.below_top(1)?])
    }

    fn pop<const N: usize>(&mut self) -> Step<[Id; N]> {
        let first = self.below_top(N)?;
        let ids = std::array::from_fn(|index| self.stack[first + index]);
        self.stack.truncate(first);
        Ok(ids)
    }

    fn close_mark(&mut self) -> Step<usize> {
        self.marks.pop().ok_or(UNDERFLOW)
    }

    fn drop_to_mark(&mut self) -> Step {
        self.close_mark().map(|first| self.stack.truncate(first))
    }

    fn tuple(&mut self, first: usize) -> Node<'a> {
        let start = self.pickle.tuple_items.len();
        self.pickle.tuple_items.extend(self.stack.drain(first..));
        Node::Tuple(start..self.pickle.tuple_items.len())
    }

    fn global(&self, module: Id, name: Id) -> Step<Node<'a>> {
        let is_name = |id| self.value(id).str().is_some_and(|text| text.len() <= 512);
        if is_name(module) && is_name(name) {
            return Ok(Node::Global { module, name });
        }
        Err(Halt::Malformed("a class has no proper name"))
    }

    fn call(&mut self, callable: Id, args: Id) -> Step<Node<'a>> {
        if self.value(callable).global() != Some(("collections", "OrderedDict")) {
            return Ok(Node::Object { callable, args, state: None, contents: None });
        }
        let Some(list) = self.value(args).item(0).map(|list| list.id) else {
            return Ok(Node::Dict(Vec::new()));
        };
        // Python 2 passes a list of pairs. It is taken, not copied, so that repeating it costs nothing.
        let malformed = || Halt::Malformed("an OrderedDict is not made of pairs");
        let Node::List(pairs) = &mut self.pickle.nodes[list as usize] else { return Err(malformed()) };
        let mut ids = Vec::new();
        for pair in std::mem::take(pairs) {
            let pair = self.value(pair).items().filter(|pair| pair.len() == 2).ok_or_else(malformed)?;
            ids.extend(pair.map(|value| value.id));
        }
        Ok(Node::Dict(ids))
    }

    fn remember(&mut self, slot: u64) -> Step {
        // Picklers give each new value the next slot, so a far one would only be a way to claim memory.
        if slot > self.pickle.nodes.len() as u64 + 255 {
            return Err(Halt::Malformed("a memo slot is out of order"));
        }
        self.memo.resize(self.memo.len().max(slot as usize + 1), None);
        self.memo[slot as usize] = Some(self.top()?);
        Ok(())
    }

    fn recall(&mut self, slot: u64) -> Step {
        let id = self.memo.get(slot as usize).copied().flatten();
        self.stack.push(id.ok_or(Halt::Malformed("an empty memo slot is read"))?);
        Ok(())
    }

    /// Moves the values from `first` up into the container below them.
    fn fill(&mut self, first: usize, are_pairs: bool) -> Step {
        let count = self.stack.len() - first;
        let mut target = self.stack[self.below_top(count + 1)?];
        let unused = self.pickle.nodes.len() as Id;
        if let Node::Object { contents, .. } = &mut self.pickle.nodes[target as usize] {
            target = *contents.get_or_insert(unused);
        }
        if target == unused {
            self.add(if are_pairs { Node::Dict(Vec::new()) } else { Node::List(Vec::new()) });
        }
        match (&mut self.pickle.nodes[target as usize], are_pairs) {
            (Node::List(ids), false) => ids.extend(self.stack.drain(first..)),
            (Node::Dict(ids), true) if count.is_multiple_of(2) => ids.extend(self.stack.drain(first..)),
            _ => return Err(Halt::Malformed("items are put in something that cannot hold them")),
        }
        Ok(())
    }

    fn build(&mut self) -> Step {
        let ([attributes], target) = (self.pop()?, self.top()?);
        match &mut self.pickle.nodes[target as usize] {
            Node::Object { state, .. } => *state = Some(attributes),
            // The version numbers that `state_dict()` hangs on its OrderedDict.
            Node::Dict(_) => {}
            _ => return Err(Halt::Malformed("attributes are set on something that has none")),
        }
        Ok(())
    }
}

/// A little-endian integer in two's complement.
fn signed(bytes: &[u8]) -> Node<'static> {
    if bytes.len() > size_of::<i128>() {
        return Node::Opaque("a very large integer");
    }
    let sign = bytes.last().map_or(0, |&top| -i128::from(top >> 7));
    Node::Int(bytes.iter().rev().fold(sign, |value, &byte| value << 8 | i128::from(byte)))
}

fn text(bytes: &[u8]) -> Node<'_> {
    str::from_utf8(bytes).map_or(Node::Opaque("text that is not UTF-8"), Node::Str)
}
