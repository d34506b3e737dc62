"""How much GPU memory a model needs, and whether a job fits. These names are the whole public interface."""

from llmmem.errors import InputError, UntrustedCodeError, one_line, suggest
from llmmem.hookspecs import hookimpl
from llmmem.model import EmptyModel, Inputs, Loader
from llmmem.registry import Registry
from llmmem.settings import PRECISIONS, ModelSettings, Settings, SettingsGroup, SummarySettings, WorkSettings
from llmmem.sources import Source, open_source
from llmmem.summarize import Summary, summary
from llmmem.weights import Weight

__all__ = [
    "PRECISIONS",
    "EmptyModel",
    "InputError",
    "Inputs",
    "Loader",
    "ModelSettings",
    "Registry",
    "Settings",
    "SettingsGroup",
    "Source",
    "Summary",
    "SummarySettings",
    "UntrustedCodeError",
    "Weight",
    "WorkSettings",
    "hookimpl",
    "one_line",
    "open_source",
    "suggest",
    "summary",
]
