"""One scored row, and what every set of rows shares."""

import csv
import json
import tempfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from unittest import mock

from published.dimensions import DIMENSIONS, SAME_AS


@dataclass
class Row:
    set: str
    case: str
    measured: float | None = None
    estimated: float | None = None
    ran: bool = True
    """False for a run that ran out of memory."""
    verdict: str | None = None
    left_out: str | None = None

    @property
    def error(self) -> float | None:
        return self.estimated / self.measured - 1 if self.measured and self.estimated is not None else None


class Data:
    """The reference folder, with its `measurements/` and `configs/`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def rows(self, name: str) -> list[dict[str, str]]:
        return list(csv.DictReader((self.folder / "measurements" / f"{name}.csv").read_text().splitlines()))

    def model(self, name: str) -> str | None:
        """Return a reference for a model that needs no network, or None if its dimensions are not at hand."""
        if name.startswith(("torchvision/", "timm/")):
            return name.partition("/")[2]
        name = SAME_AS.get(name, name)
        folder = self.folder / "configs" / "models" / name.replace("/", "--")
        if folder.is_dir():
            return str(folder)
        return saved(json.dumps(DIMENSIONS[name])) if name in DIMENSIONS else None


@cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory()


@cache
def saved(config: str) -> str:
    folder = Path(tempfile.mkdtemp(dir=_scratch().name))
    (folder / "config.json").write_text(config)
    return str(folder)


def causal_loss(function):
    """Give causal language models the loss that a measurement was taken with."""
    from transformers.loss.loss_utils import LOSS_MAPPING

    return mock.patch.dict(LOSS_MAPPING, ForCausalLM=function)
