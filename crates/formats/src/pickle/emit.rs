//! Writes the part of protocol 2 that `torch.load(weights_only=True)` accepts.

use super::opcode::*;

/// A pickle being written. Each method adds one value.
pub(crate) struct Emitter {
    bytes: Vec<u8>,
    /// The globals so far, each at its slot in the memo. There are only a few dozen to choose from.
    globals: Vec<(&'static str, &'static str)>,
}

impl Emitter {
    /// The pickle of the one value that `write` adds.
    pub(crate) fn pickle(write: impl FnOnce(&mut Self)) -> Vec<u8> {
        let mut emitter = Self { bytes: vec![PROTO, 2], globals: Vec::new() };
        write(&mut emitter);
        emitter.bytes.push(STOP);
        emitter.bytes
    }

    pub(crate) fn bool(&mut self, value: bool) {
        self.bytes.push(if value { NEWTRUE } else { NEWFALSE });
    }

    pub(crate) fn uint(&mut self, value: u64) {
        let (opcode, width): (&[u8], _) = match value {
            0..0x100 => (&[BININT1], 1),
            0x100..0x8000_0000 => (&[BININT], 4),
            _ => (&[LONG1, 9], 9),
        };
        self.bytes.extend(opcode);
        self.bytes.extend(&u128::from(value).to_le_bytes()[..width]);
    }

    pub(crate) fn str(&mut self, text: &str) {
        self.bytes.push(BINUNICODE);
        self.bytes.extend((text.len() as u32).to_le_bytes());
        self.bytes.extend(text.as_bytes());
    }

    pub(crate) fn global(&mut self, module: &'static str, name: &'static str) {
        if let Some(slot) = self.globals.iter().position(|&global| global == (module, name)) {
            return self.bytes.extend([BINGET, slot as u8]);
        }
        self.bytes.push(GLOBAL);
        self.bytes.extend(format!("{module}\n{name}\n").as_bytes());
        self.bytes.extend([BINPUT, self.globals.len() as u8]);
        self.globals.push((module, name));
    }

    /// A tuple of the values that `write` adds.
    pub(crate) fn tuple(&mut self, write: impl FnOnce(&mut Self)) {
        self.bytes.push(MARK);
        write(self);
        self.bytes.push(TUPLE);
    }

    /// A dict with an entry for each of `entries`, whose values `write` adds.
    pub(crate) fn dict<'a, T>(
        &mut self,
        entries: impl IntoIterator<Item = (&'a str, T)>,
        mut write: impl FnMut(&mut Self, T),
    ) {
        self.bytes.push(EMPTY_DICT);
        for (key, value) in entries {
            self.str(key);
            write(self, value);
            self.bytes.push(SETITEM);
        }
    }

    /// The result of calling a global with the values that `write` adds.
    pub(crate) fn call(&mut self, module: &'static str, name: &'static str, write: impl FnOnce(&mut Self)) {
        self.global(module, name);
        self.tuple(write);
        self.bytes.push(REDUCE);
    }

    /// A reference to something outside the pickle, by the tuple of the values that `write` adds.
    pub(crate) fn persistent(&mut self, write: impl FnOnce(&mut Self)) {
        self.tuple(write);
        self.bytes.push(BINPERSID);
    }
}
