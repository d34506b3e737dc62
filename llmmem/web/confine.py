"""A second line of defence in a worker: model libraries cannot open the server's files, connect or start programs.

The first line is hosted mode in `llmmem.sources`. This one is for config fields that nobody knows about yet.
"""

import os
import site
import sys
import sysconfig
from collections.abc import Iterable
from typing import Any

from llmmem.sources.visitor import Visitor

_CODE = (".py", ".pyc")
_HARMLESS = ("/dev/null", "/dev/urandom", "/proc/cpuinfo", "/proc/meminfo")
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT
_NETWORK = frozenset(["socket.connect", "socket.getaddrinfo", "socket.gethostbyname", "socket.sendto"])
_PROGRAMS = frozenset(["subprocess.Popen", "os.system", "os.exec", "os.posix_spawn", "os.spawn"])
_WATCHED = _NETWORK | _PROGRAMS | {"open"}


def confine(guest: Visitor, also_readable: Iterable[str] = ()) -> None:
    """This cannot be undone, so it is for a process that ends with its job."""
    folders = tuple(os.path.join(os.path.abspath(folder), "") for folder in (*_installed(), *also_readable))

    def refuse(event: str, arguments: tuple[Any, ...]) -> None:
        if event not in _WATCHED or guest.is_asking_hub:
            return
        if event != "open" or not _may_open(arguments[0], arguments[2], folders):
            raise PermissionError("the web page lets a model open no file, address or program")

    sys.dont_write_bytecode = True
    sys.addaudithook(refuse)


def _installed() -> list[str]:
    """Python's own folders, and those of imported packages, which may be installed in place."""
    files = [str(getattr(module, "__file__", "")) for name, module in list(sys.modules.items()) if "." not in name]
    own = [os.path.dirname(file) for file in files if file.endswith("__init__.py")]
    return [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages(), *own]


def _may_open(target: Any, flags: int, folders: tuple[str, ...]) -> bool:
    if isinstance(target, int):  # already open
        return True
    path = os.path.abspath(os.fsdecode(target))
    return path in _HARMLESS or (not flags & _WRITING and (path.endswith(_CODE) or path.startswith(folders)))
