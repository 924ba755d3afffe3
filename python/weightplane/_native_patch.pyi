# The types of `_native.patch`.

from os import PathLike
from typing import Any, TypeAlias

_Path: TypeAlias = str | PathLike[str]
_Dict: TypeAlias = dict[str, Any]
_Lent: TypeAlias = tuple[_Dict, dict[str, str]]

def make(old: _Lent, new: _Lent, threads: int | None, options: _Dict) -> bytes: ...
def apply(
    tensors: _Lent, patch: bytes | _Path, like: object | None, threads: int | None, options: _Dict
) -> tuple[_Dict, list[str]]: ...
def make_file(old: _Path, new: _Path, output: _Path, options: _Dict) -> Any: ...
def apply_file(old: _Path, patch: _Path, output: _Path, options: _Dict) -> Any: ...
