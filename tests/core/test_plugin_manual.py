import re
import sys
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path

from torch import nn

import llmmem
from llmmem import hookspecs
from llmmem.plugins import Plugins, plugins

MANUAL = (Path(__file__).parents[2] / "docs" / "plugins.md").read_text()


def test_the_manuals_plugin_works(tmp_path, monkeypatch):
    (tmp_path / "llmmem_ema.py").write_text(re.search(r"```python\n(.*?)```", MANUAL, re.DOTALL)[1])
    monkeypatch.syspath_prepend(tmp_path)
    found = Plugins([EntryPoint("ema", "llmmem_ema", "llmmem"), *entry_points(group="llmmem")])
    del sys.modules["llmmem_ema"]
    monkeypatch.setattr(plugins(), "hook", found.hook)
    monkeypatch.setattr(plugins(), "registry", found.registry)
    plain, averaged = (
        llmmem.estimate_training(nn.Linear(4, 8), input_size=(1, 4), gpu="cpu", ema=on) for on in (False, True)
    )
    assert averaged.peak_allocated_bytes - plain.peak_allocated_bytes == 4 * 40


def test_the_manual_lists_every_hook():
    assert set(re.findall(r"^\| `(llmmem_\w+)`", MANUAL, re.MULTILINE)) == {
        name for name in dir(hookspecs) if name.startswith("llmmem_")
    }
