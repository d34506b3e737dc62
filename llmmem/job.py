"""What the user asked for, from flags or keywords, as a model and its settings."""

from dataclasses import dataclass, field
from typing import Any

from llmmem.plugins import plugins
from llmmem.settings import Settings


@dataclass
class Job:
    kind: str
    """`train` or `infer`."""
    model: Any
    """A name, a path, a live module, or None when the settings describe the model."""
    settings: Settings
    inputs: object = None
    notes: list[str] = field(default_factory=list)
    """Sentences for the result's assumptions."""


def make_job(kind: str, model: Any, values: dict[str, Any], inputs: object = None) -> Job:
    return Job(kind, model, plugins().settings(kind, values), inputs)
