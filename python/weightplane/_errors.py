"""One tree of exceptions, which also fits Python's own."""


class Error(Exception):
    """Any failure of Weightplane."""


class UsageError(Error, ValueError):
    """The arguments make no sense, whatever the files hold."""


class StorageError(Error, OSError):
    """The disk, the network or the operating system failed."""


class NotFoundError(StorageError, FileNotFoundError):
    """A file, folder, repository or bundle is not there."""


class ExistsError(StorageError, FileExistsError):
    """The output would replace something."""


class CorruptError(Error, ValueError):
    """A file is malformed, cut short or fails its checksum."""


class MismatchError(Error, ValueError):
    """Names, shapes, dtypes, values or sets of bundles that must agree do not."""


class LayoutError(Error, ValueError):
    """The model cannot be divided as asked."""


class UnsupportedError(Error):
    """The request is sound, but beyond a stated limit or this release."""


class PartialWrite(Error):
    """A load into existing tensors failed after it began to write them."""


class GroupError(Error, RuntimeError):
    """Another rank has died, is frozen or cut off, or did not make the call in time."""
