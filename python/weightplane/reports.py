"""What calls return: plain dicts, the same as the command prints with `--json`."""

from typing import Any, Literal, NotRequired, TypedDict


class Cut(TypedDict):
    axis: int
    ranges: list[tuple[int, int]]


class TensorSummary(TypedDict):
    name: str
    dtype: str
    shape: list[int]
    bytes: int
    global_shape: NotRequired[list[int]]
    piece: NotRequired[list[Cut]]


class SetRecord(TypedDict):
    id: str | None
    origin: NotRequired[str]
    scheme: dict[str, Any]
    workers: list[str]


class Inspection(TypedDict):
    model: str
    set: SetRecord | None
    worker: str | None
    parameters: int
    bytes: int
    tensors: list[TensorSummary]
    metadata: dict[str, str]
    side_files: list[str]
    left_out: list[str]
    values: dict[str, Any]


class BundleSummary(TypedDict):
    worker: str
    rank: int
    folder: str
    layers: list[str]
    other_tensors: list[str]
    tensors: int
    bytes: int
    pieces: NotRequired[list[TensorSummary]]


class Split(TypedDict):
    model: str
    output: str
    dry_run: bool
    scheme: dict[str, Any]
    set: str | None
    bundles: list[BundleSummary]
    left_out: list[str]
    values: dict[str, Any]


class Written(TypedDict):
    output: str
    files: list[str]
    tensors: int
    bytes: int
    left_out: list[str]
    values: dict[str, Any]


class Converted(Written):
    cast: int
    kept_quantised: list[str]


class Verified(TypedDict):
    model: str
    tensors: int
    bytes: int
    checksummed: bool
    against: str | None
    steps: list[int] | None


class VersionRecord(TypedDict):
    step: int
    kind: Literal["base", "delta"]
    parent: int | None
    id: str
    parent_id: str | None
    bytes: int
    total_bytes: int
    time: int
    duration_ms: int
    folder: str
    manifest: str


class Saved(VersionRecord):
    phases: list[tuple[str, float]]
    warning: str | None


class Pruned(TypedDict):
    kept: list[int]
    removed: list[int]
    paths_removed: int
    in_progress: int


class StepSummary(TypedDict):
    step: int
    kind: Literal["base", "delta"]
    rows: int
    ssd_rows: int


class Imported(TypedDict):
    steps: list[StepSummary]
    skipped: list[str]
    ssd_paths: list[str]
    left_out: list[str]


class Exported(TypedDict):
    output: str
    steps: list[StepSummary]
    left_out: list[str]
    warning: str | None


class Patch(TypedDict):
    output: str
    bytes: int
    model_bytes: int
    tensors: int
    changed: int
    added: list[str]
    replaced: list[str]
    removed: list[str]


class Followed(TypedDict):
    step: int
    patched: int
    read: int
