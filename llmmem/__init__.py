"""How much GPU memory a model needs, and whether a job fits. These names are the whole public interface."""

from llmmem.engine import estimate_inference, estimate_training
from llmmem.errors import InputError, UntrustedCodeError, one_line, suggest
from llmmem.estimate import Estimate
from llmmem.hardware import Hardware
from llmmem.hookspecs import hookimpl
from llmmem.kv_cache import cache_bytes, kv_element_bytes
from llmmem.layers import ancestors
from llmmem.layout import Layout, require_divisor
from llmmem.model import CacheLayer, EmptyModel, Inputs, Loader
from llmmem.plugins import registered
from llmmem.registry import OptimizerRule, Registry, ScratchRule, look_up
from llmmem.run import Run
from llmmem.settings import (
    PRECISIONS,
    CardSettings,
    InferSettings,
    ModelSettings,
    ParallelSettings,
    Settings,
    SettingsGroup,
    ShardingSettings,
    StepSettings,
    SummarySettings,
    TrainSettings,
    WorkSettings,
)
from llmmem.sources import Source, open_source
from llmmem.summarize import Summary, summary
from llmmem.timeline import Allocation, Event, Free, Mark, Timeline
from llmmem.units import format_bytes, parse_count
from llmmem.weights import Weight

__all__ = [
    "PRECISIONS",
    "Allocation",
    "CacheLayer",
    "CardSettings",
    "EmptyModel",
    "Estimate",
    "Event",
    "Free",
    "Hardware",
    "InferSettings",
    "InputError",
    "Inputs",
    "Layout",
    "Loader",
    "Mark",
    "ModelSettings",
    "OptimizerRule",
    "ParallelSettings",
    "Registry",
    "Run",
    "ScratchRule",
    "Settings",
    "SettingsGroup",
    "ShardingSettings",
    "Source",
    "StepSettings",
    "Summary",
    "SummarySettings",
    "Timeline",
    "TrainSettings",
    "UntrustedCodeError",
    "Weight",
    "WorkSettings",
    "ancestors",
    "cache_bytes",
    "estimate_inference",
    "estimate_training",
    "format_bytes",
    "hookimpl",
    "kv_element_bytes",
    "look_up",
    "one_line",
    "open_source",
    "parse_count",
    "registered",
    "require_divisor",
    "suggest",
    "summary",
]
