"""How much GPU memory a model needs, and whether a job fits. These names are the whole public interface."""

from llmmem.collect import collect_activations, collect_weights
from llmmem.configs.reader import ConfigReader, Reading
from llmmem.configs.section import Section
from llmmem.engine import estimate_inference, estimate_training
from llmmem.errors import InputError, UntrustedCodeError, one_line, suggest
from llmmem.estimate import Estimate
from llmmem.gpus import all_gpus
from llmmem.hardware import Hardware
from llmmem.hookspecs import hookimpl
from llmmem.kv_cache import cache_bytes, kv_element_bytes
from llmmem.layers import ancestors
from llmmem.layout import Layout, require_divisor
from llmmem.model import CacheLayer, EmptyModel, Inputs, Loader
from llmmem.planner.planning import plan
from llmmem.planner.remedy import Remedy
from llmmem.planner.result import Plan
from llmmem.plugins import registered
from llmmem.registry import OptimizerRule, Registry, ScratchRule, look_up
from llmmem.rewrite import Rewriter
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
from llmmem.timeline import Allocation, Event, Free, Mark, Place, Timeline
from llmmem.units import format_bytes, parse_count
from llmmem.verdict import SPARE
from llmmem.weights import Weight

__all__ = [
    "PRECISIONS",
    "SPARE",
    "Allocation",
    "CacheLayer",
    "CardSettings",
    "ConfigReader",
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
    "Place",
    "Plan",
    "Reading",
    "Registry",
    "Remedy",
    "Rewriter",
    "Run",
    "ScratchRule",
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
    "registered",
    "require_divisor",
    "suggest",
    "summary",
]
