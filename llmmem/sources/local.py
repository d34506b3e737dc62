"""Files on this machine, and a config on standard input."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from llmmem.errors import InputError
from llmmem.sources.base import Source
from llmmem.units import format_bytes


def read_within(stream: BinaryIO, limit: int, name: str) -> bytes:
    data = stream.read(limit + 1)
    if len(data) > limit:
        raise InputError(f"{name} is over {format_bytes(limit)}, too large for a config. Name the model's folder.")
    return data


class LocalSource(Source):
    is_local = True

    def __init__(self, text: str, path: Path) -> None:
        super().__init__(text)
        self.file = None if path.is_dir() else path.name
        self._folder = path.parent if self.file else path
        self.location = str(self._folder)

    def files(self) -> list[str]:
        # One level down finds a GGUF type's own folder, without crawling a whole disk.
        paths = [*self._folder.glob("*"), *self._folder.glob("*/*")]
        return sorted(path.relative_to(self._folder).as_posix() for path in paths if path.is_file())

    def read(self, name: str, limit: int) -> bytes | None:
        if not (self._folder / name).exists():
            return None
        with self._open(name) as stream:
            return read_within(stream, limit, self.describe(name))

    def read_range(self, name: str, start: int, length: int) -> tuple[bytes, int]:
        with self._open(name) as stream:
            size = stream.seek(0, 2)
            stream.seek(min(start, size))
            return stream.read(min(length, size)), size

    @contextmanager
    def _open(self, name: str) -> Iterator[BinaryIO]:
        try:
            with (self._folder / name).open("rb") as stream:
                yield stream
        except OSError as error:
            message = f"Cannot read {self.describe(name)}: {error.strerror}. Check the file and its permissions."
            raise InputError(message) from error


class StdinSource(Source):
    is_local = True

    def __init__(self) -> None:
        super().__init__("standard input")
        self.file = "config.json"

    def files(self) -> list[str]:
        return ["config.json"]

    def read(self, name: str, limit: int) -> bytes | None:
        return read_within(sys.stdin.buffer, limit, self.text) if name == self.file else None

    def read_range(self, name: str, start: int, length: int) -> tuple[bytes, int]:
        raise InputError("Only a config can be read from standard input. Give the checkpoint's path.")
