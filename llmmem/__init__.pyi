# The whole public interface. `__init__.py` reads this list.

from .collect import collect_activations, collect_weights
from .configs.reader import ConfigReader, Reading
from .configs.section import Section
from .engine import estimate_inference, estimate_training
from .errors import InputError, MissingInputsError, UntrustedCodeError, one_line, suggest
from .estimate import Estimate
from .gpus import all_gpus
from .guard.check import Guard, preflight
from .guard.failures import DoesNotFit
from .guard.script import Script
from .guard.tracking import track
from .hardware import Hardware
from .hookspecs import hookimpl
from .kv_cache import cache_bytes, kv_element_bytes
from .layers import ancestors
from .layout import Layout, require_divisor
from .model import CacheLayer, EmptyModel, Inputs, Loader
from .planner.planning import plan
from .planner.remedy import Remedy
from .planner.result import Plan
from .plugins import registered
from .registry import OptimizerRule, Registry, ScratchRule, look_up
from .rewrite import Rewriter
from .run import Run
from .settings import (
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
from .sources import Source, open_source
from .summarize import Summary, summary
from .timeline import Allocation, Event, Free, Mark, Place, Timeline
from .units import format_bytes, parse_count
from .verdict import SPARE
from .weights import Weight

__all__ = [
    "PRECISIONS",
    "SPARE",
    "Allocation",
    "CacheLayer",
    "CardSettings",
    "ConfigReader",
    "DoesNotFit",
    "EmptyModel",
    "Estimate",
    "Event",
    "Free",
    "Guard",
    "Hardware",
    "InferSettings",
    "InputError",
    "Inputs",
    "Layout",
    "Loader",
    "Mark",
    "MissingInputsError",
    "ModelSettings",
    "OptimizerRule",
    "ParallelSettings",
    "Place",
    "Plan",
    "Reading",
    "Registry",
    "Remedy",
    "Rewriter",
    "Run",
    "ScratchRule",
    "Script",
    "Section",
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
    "all_gpus",
    "ancestors",
    "cache_bytes",
    "collect_activations",
    "collect_weights",
    "estimate_inference",
    "estimate_training",
    "format_bytes",
    "hookimpl",
    "kv_element_bytes",
    "look_up",
    "one_line",
    "open_source",
    "parse_count",
    "plan",
    "preflight",
    "registered",
    "require_divisor",
    "suggest",
    "summary",
    "track",
]

_IMPORTED_AT: int
