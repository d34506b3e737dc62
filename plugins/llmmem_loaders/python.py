"""Loads `package.module:factory` or `file.py:factory`. Naming code this way is the user's request to run it."""

import importlib
import importlib.util
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from functools import reduce
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from llmmem import (
    EmptyModel,
    InputError,
    Loader,
    ModelSettings,
    Registry,
    Settings,
    Source,
    hookimpl,
    one_line,
    suggest,
)

if TYPE_CHECKING:
    from torch import nn

_REFERENCE = re.compile(r"(?P<module>.+\.py|[\w.]+):(?P<factory>[A-Za-z_][\w.]*)")


class PythonModel(EmptyModel):
    def build(self) -> "nn.Module":
        from torch import nn

        location, _, name = self.name.rpartition(":")
        # The import is inside the build, so that a model made at the top of a script is empty too.
        with _importable(location), redirect_stdout(sys.stderr):
            factory = _find(_import(location), name, location)
            module = factory if isinstance(factory, nn.Module) else factory(**self.settings[ModelSettings].set)
        if not isinstance(module, nn.Module):
            raise InputError(f"{self.name} returned a {type(module).__name__}. It must return a torch.nn.Module.")
        return module


@contextmanager
def _importable(location: str) -> Iterator[None]:
    """Let the code import its neighbours, as `python file.py` and `python -m module` would."""
    folder = str(Path(location).expanduser().resolve().parent if location.endswith(".py") else Path.cwd())
    argv, sys.argv = sys.argv, [location]
    sys.path.insert(0, folder)
    try:
        yield
    except SystemExit as error:
        raise InputError(
            f'{location} exits when imported. Put its script under `if __name__ == "__main__"`.'
        ) from error
    finally:
        sys.path.remove(folder)
        sys.argv = argv


def _import(location: str) -> ModuleType:
    path = Path(location).expanduser()
    if location.endswith(".py") and not path.is_file():
        raise InputError(f"{location} was not found. Check the path.")
    try:
        if not location.endswith(".py"):
            return importlib.import_module(location)
        spec = importlib.util.spec_from_file_location(f"llmmem_user_{path.stem}", path)
        if spec is None or spec.loader is None:
            raise ImportError(location)
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    except Exception as error:
        raise InputError(
            f"Importing {location} failed ({one_line(error)}). Check that Python can import it."
        ) from error
    return module


def _find(module: ModuleType, name: str, location: str) -> Callable[..., Any]:
    try:
        found: Any = reduce(getattr, name.split("."), module)
    except AttributeError:
        near = suggest(name, dir(module))
        raise InputError(f"{location} has no {name}.{near or ' Name a function or class in it.'}") from None
    if not callable(found):
        raise InputError(f"{location}:{name} cannot be called. Name a function or class that returns the model.")
    return found  # type: ignore[no-any-return]


class PythonLoader(Loader):
    name = "python"
    order = 10

    def claims(self, source: Source) -> bool:
        if source.is_local and source.text.endswith(".py"):
            raise InputError(f"Say what builds the model in {source.text}, as {source.text}:make_model.")
        return (
            not source.is_local
            and not source.text.startswith(("hf-hub:", "hf_hub:"))
            and bool(_REFERENCE.fullmatch(source.text))
        )

    def load(self, source: Source, settings: Settings) -> EmptyModel:
        return PythonModel(source.text, settings)


@hookimpl
def llmmem_register(registry: Registry) -> None:
    registry.loaders.append(PythonLoader())
