"""The hooks that a plugin can implement. A plugin is a module named in the `llmmem` entry-point group.

Implementations run in the order of their plugins' names, unless marked `tryfirst` or `trylast`.
"""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import pluggy

if TYPE_CHECKING:
    from llmmem.registry import Registry
    from llmmem.settings import Settings
    from llmmem.weights import Weight

hookspec = pluggy.HookspecMarker("llmmem")
hookimpl = pluggy.HookimplMarker("llmmem")


@hookspec
def llmmem_register(registry: "Registry") -> None:
    """Add named things: loaders, settings groups, weight formats. Runs once, at start-up: import no torch."""


@hookspec
def llmmem_model_states(weights: Sequence["Weight"], dtype: str, settings: "Settings") -> Mapping[str, int] | None:
    """Return extra columns, as JSON key to bytes, for the dtype table's row called `dtype`, or None.

    `weights` are the model's records as that row stores them.
    """
