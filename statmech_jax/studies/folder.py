"""The folder of a store, which one sweep at a time holds."""

import errno
import json
import os
import re
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import filelock

from statmech_jax.studies.disk import local_path
from statmech_jax.studies.layout import FORMAT
from statmech_jax.studies.naming import CHUNK_FILE

LOCK = "status/statmech-jax.lock"
"""In the store, so that every path to it meets one lock, and in an array, where Zarr does not
take it for a member of the group."""

_FILES_OF_ZARR = re.compile(r"zarr\.json|c(\.\d+)*|.+\.partial")


class Folder:
    """A context in which no other thread or process writes to the store at `out`.

    The lock is the operating system's, so it ends with its process. On a file system without
    `flock` it is the file's mere presence, which can outlast it. The folder itself is never
    replaced, and so keeps its owner and permissions. One left without a store is as it was found.
    """

    def __init__(self, out: Any) -> None:
        self.path = local_path("out", out).resolve()
        self.name = os.fspath(out)
        self._lock_file = self.path / LOCK

    def __enter__(self) -> Self:
        if not (self._is_vacant() or self.holds_sweep()):
            raise FileExistsError(
                f"{self.name} holds something other than a sweep. It was left untouched: give "
                "another path."
            )
        self._existed = self.path.exists()
        self._lock_file.parent.mkdir(parents=True, exist_ok=True)
        # A finished store that is protected from writing can still be checked and read.
        self.is_writable = os.access(self._lock_file.parent, os.W_OK)
        self._lock = filelock.FileLock(self._lock_file, timeout=0)
        if self.is_writable:
            try:
                self._lock.acquire()
            except filelock.Timeout:
                raise BlockingIOError(
                    errno.EAGAIN,
                    f"Another sweep is writing to out = {self.name!r}. Wait for it, stop it, or "
                    "give another path. If none is running on any machine, one was killed on a "
                    f"file system without locks: delete {self._lock_file} and run this again.",
                ) from None
            self._held = self._lock_file.stat()
        return self

    def __exit__(self, *_: object) -> None:
        try:
            if is_unused := self.is_writable and self._is_held() and self._is_vacant():
                self.clear()
        finally:
            self._lock.release()
        if is_unused:
            with suppress(OSError):  # the next sweep has moved in
                self._lock_file.unlink(missing_ok=True)
                self._lock_file.parent.rmdir()
                if not self._existed:
                    self.path.rmdir()

    def holds_sweep(self) -> bool:
        """Whether a store has been made here."""
        try:
            metadata = json.loads((self.path / "zarr.json").read_bytes())
            return metadata["attributes"]["format"] == FORMAT
        except (ValueError, TypeError, KeyError, FileNotFoundError, NotADirectoryError):
            return False

    def require_held(self) -> None:
        """Refuse to go on in a folder that another sweep may have taken."""
        if not self.is_writable:
            raise PermissionError(
                f"The store {self.name} is unfinished and read-only: give out= a writable copy."
            )
        if not self._is_held():
            raise FileNotFoundError(
                f"The store {self.name} was deleted or moved during the sweep. Run the sweep again."
            )

    def clear(self) -> None:
        """Remove all that a sweep wrote here, but the lock."""
        self.require_held()
        (self.path / "zarr.json").unlink(missing_ok=True)
        for entry in [*self._lock_file.parent.iterdir(), *self.path.iterdir()]:
            if entry in (self._lock_file, self._lock_file.parent):
                continue
            if entry.is_dir() and self._is_array(entry):
                shutil.rmtree(entry)
            elif _FILES_OF_ZARR.fullmatch(entry.name):
                entry.unlink()

    def _is_held(self) -> bool:
        # The lock's file is open, so no new file can have its number.
        try:
            return os.path.samestat(self._held, self._lock_file.stat())
        except FileNotFoundError:
            return False

    def _is_array(self, folder: Path) -> bool:
        names = (file.name for file in folder.iterdir() if file != self._lock_file)
        return all(_FILES_OF_ZARR.fullmatch(name) or CHUNK_FILE.fullmatch(name) for name in names)

    def _is_vacant(self) -> bool:
        """Whether there is nothing here, or only the beginning of a store, with no result."""
        if not self.path.is_dir():
            return not self.path.exists()
        status, entries = self._lock_file.parent, list(self.path.iterdir())
        if not self._lock_file.exists():
            return all(e == status and e.is_dir() and not os.listdir(e) for e in entries)
        return not any(status.glob("c*")) and all(
            self._is_array(e) if e.is_dir() else e.match("zarr.*.partial") for e in entries
        )
