"""The public names."""

from . import experts, patch
from ._average import Aggregator, Loaded, add_diff, average, diff, load_into
from ._checkpoints import Checkpoints
from ._diloco import DiLoCo
from ._errors import (
    CorruptError,
    Error,
    ExistsError,
    GroupError,
    LayoutError,
    MismatchError,
    NotFoundError,
    PartialWrite,
    StorageError,
    UnsupportedError,
    UsageError,
)
from ._files import convert, inspect, merge, split, verify
from ._follower import Follower
from ._group import Group, Work
from ._memory import load, save
from ._native import VERSION as __version__
from ._outer import OuterOptimizer
from ._pending import Pending
from ._recsdk import export_recsdk, import_recsdk
from ._tables import PerRank, Table, TableBatches, TableUpdate
from ._tracker import RowTracker

__all__ = [
    "Aggregator",
    "Checkpoints",
    "CorruptError",
    "DiLoCo",
    "Error",
    "ExistsError",
    "Follower",
    "Group",
    "GroupError",
    "LayoutError",
    "Loaded",
    "MismatchError",
    "NotFoundError",
    "OuterOptimizer",
    "PartialWrite",
    "Pending",
    "PerRank",
    "RowTracker",
    "StorageError",
    "Table",
    "TableBatches",
    "TableUpdate",
    "UnsupportedError",
    "UsageError",
    "Work",
    "__version__",
    "add_diff",
    "average",
    "convert",
    "diff",
    "experts",
    "export_recsdk",
    "import_recsdk",
    "inspect",
    "load",
    "load_into",
    "merge",
    "patch",
    "save",
    "split",
    "verify",
]
