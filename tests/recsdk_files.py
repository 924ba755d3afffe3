"""A writer and a reader of RecSDK's files, made from a description of the format.

A table is a dict: `key` has the keys, and each other entry the f32 rows of a column.
"""

import json
import struct

import numpy as np

META = np.dtype([("key", "<i8"), ("offset", "<u4")])
ADAM = ("embedding", "LazyAdam_momentum", "LazyAdam_velocity")


def table(keys, columns=ADAM, width=4, seed=0):
    random = np.random.default_rng(seed)
    keys = random.permutation(np.array(keys, "<i8"))
    return {"key": keys} | {name: random.random((len(keys), width), "<f4") for name in columns}


def take(rows, which):
    return {name: array[which] for name, array in rows.items()}


def upsert(*parts):
    """The last row of each key, in order of key."""
    rows = {name: np.concatenate([part[name] for part in parts])[::-1] for name in parts[0]}
    return take(rows, np.unique(rows["key"], return_index=True)[1])


def prefix(kind):
    return "delta-" if kind == "delta" else ""


def save_folder(root, kind, step, name="model.ckpt"):
    return root / f"{prefix(kind)}sparse-{name}-{step}"


def write_save(root, kind, step, tables, name="model.ckpt"):
    for table_name, rows in tables.items():
        for column, array in rows.items():
            folder = save_folder(root, kind, step, name) / table_name / column
            folder.mkdir(parents=True, exist_ok=True)
            array.tofile(folder / "slice.data")
            np.array([*array.shape, array.itemsize], "<i8").tofile(folder / "slice.attribute")


def write_index(root, saves):
    tags = {"base": "DueTime", "delta": "Seconds"}
    entries = [
        {"timestamp": "1700000000", "export_tag": tags[kind], "type": kind, "global_step": step, "cost_ms": 5}
        for kind, step in saves
    ]
    (root / "model_index.json").write_text(json.dumps(entries, indent=4))


def write_ssd(folder, kind, step, files, data_folder=None):
    """One rank's `files` of a table, by id. Records lie among dead ones, in another order than their meta."""
    for each in (folder, data_folder or folder):
        each.mkdir(parents=True, exist_ok=True)
    name = folder.name.encode()
    listing = struct.pack(f"<I{len(name)}sQ{len(files)}Q", len(name), name, len(files), *files)
    (folder / f"{folder.name}.meta.{step}").write_bytes(listing)
    for file, rows in files.items():
        floats = np.hstack([array for column, array in rows.items() if column != "key"])
        data, meta = bytearray(), np.zeros(len(floats), META)
        for row in reversed(range(len(floats))):
            data += struct.pack("<Q", floats.shape[1]) + (-floats[row]).tobytes()
            meta[row] = (rows["key"][row], len(data))
            data += struct.pack("<Q", floats.shape[1]) + floats[row].tobytes()
        target = data_folder or folder
        meta.tofile(target / f"{prefix(kind)}{file}.meta.{step}")
        (target / f"{prefix(kind)}{file}.data.{step}").write_bytes(data)
        (target / f"{file}.data.latest").write_bytes(b"working")


def read_slices(folder, columns):
    rows = {}
    for column in ("key", *columns):
        *shape, size = np.fromfile(folder / column / "slice.attribute", "<i8")
        array = np.fromfile(folder / column / "slice.data", "<i8" if column == "key" else "<f4")
        assert size == array.itemsize
        rows[column] = array.reshape(shape)
    return rows


def read_ssd(folder, kind, step, columns):
    """Each file of one rank's table."""
    listing = (folder / f"{folder.name}.meta.{step}").read_bytes()
    (length,) = struct.unpack_from("<I", listing)
    count, *files = np.frombuffer(listing[4 + length :], "<u8")
    assert (listing[4 : 4 + length].decode(), count) == (folder.name, len(files))
    for file in files:
        meta = np.fromfile(folder / f"{prefix(kind)}{file}.meta.{step}", META)
        data = (folder / f"{prefix(kind)}{file}.data.{step}").read_bytes()
        offsets = meta["offset"].tolist()
        floats = [np.frombuffer(data, "<f4", struct.unpack_from("<Q", data, at)[0], at + 8) for at in offsets]
        yield {"key": meta["key"]} | dict(
            zip(columns, np.hsplit(np.array(floats), len(columns)), strict=True)
        )


def replay(root, step, name, columns=ADAM):
    """The table `name` at `step`: the nearest base in the index, and the deltas since."""
    chain = []
    for entry in json.loads((root / "model_index.json").read_text()):
        chain = [*(chain if entry["type"] == "delta" else []), (entry["type"], entry["global_step"])]
        if entry["global_step"] == step:
            break
    parts = []
    for kind, at in chain:
        parts.append(read_slices(save_folder(root, kind, at) / name, columns))
        for rank in root.glob("ssd_sparse_model_rank_*"):
            parts += read_ssd(rank / name, kind, at, columns)
    return upsert(*parts)
