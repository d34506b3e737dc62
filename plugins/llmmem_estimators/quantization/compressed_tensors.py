"""compressed-tensors checkpoints (compressed-tensors 0.21.0: `quantization/lifecycle/initialize.py`, `compressors`)."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal

from pydantic import Field, PositiveInt

from llmmem import Weight
from llmmem_estimators.quantization.config_base import Section, Unmodelled
from llmmem_estimators.quantization.names import is_router, saved_names
from llmmem_estimators.quantization.packing import ceil_div, groups_in, int32_bytes, pack
from llmmem_estimators.quantization.scheme import Scheme, each
from llmmem_estimators.quantization.settings import GroupSize

_SHAPE_BYTES = 2 * 8  # a packed matrix keeps its shape as two int64


class Activations(Section):
    dynamic: bool | str = False
    symmetric: bool = True


class Values(Section):
    num_bits: int = Field(8, ge=1, le=8)
    type: Literal["int", "float"] = "int"
    symmetric: bool = True
    strategy: Literal["tensor", "channel", "group", "tensor_group", "block"] | None = None
    group_size: GroupSize | None = None
    block_structure: tuple[PositiveInt, PositiveInt] = (128, 128)
    actorder: bool | str | None = None

    def scale_shape(self, outputs: int, inputs: int) -> tuple[int, int]:
        if self.strategy == "block":
            return ceil_div(outputs, self.block_structure[0]), ceil_div(inputs, self.block_structure[1])
        if self.strategy == "tensor" or not (self.strategy or self.group_size):
            return 1, 1
        return outputs, 1 if self.strategy == "channel" else groups_in(inputs, self.group_size or -1)


class Group(Section):
    targets: list[str]
    weights: Values | None = None
    input_activations: Activations | None = None
    format: str | None = None

    def store(self, weight: Weight, format: str) -> Weight:
        values = self.weights
        if values is None:
            return weight
        width = 4 if weight.dtype == "float32" else 2  # scales have the model's dtype
        if values.type == "float" and values.num_bits == 4:
            return pack(weight, "nvfp4" if values.group_size == 16 else "mxfp4", partial(self._fp4, values))
        if values.type == "float":
            is_mx = values.group_size == 32  # MXFP8's scales are one-byte exponents
            return pack(weight, "fp8", partial(self._bytewise, values, 1 if is_mx else width))
        name = "w8a8" if values.num_bits == 8 and self.input_activations else "wna16"
        layout = self._packed if (self.format or format) == "pack-quantized" else self._bytewise
        return pack(weight, name, partial(layout, values, width))

    def _fp4(self, values: Values, outputs: int, inputs: int) -> list[int]:
        rows, columns = values.scale_shape(outputs, inputs)
        global_scales = [4] * (2 if self.input_activations else 1) if values.group_size == 16 else []
        return [outputs * ceil_div(inputs, 2), rows * columns, *global_scales]

    def _bytewise(self, values: Values, width: int, outputs: int, inputs: int) -> list[int]:
        rows, columns = values.scale_shape(outputs, inputs)
        zeros = [] if values.symmetric else [rows * columns]
        return [outputs * inputs, width * rows * columns, *zeros, *self._input_scales(width)]

    def _packed(self, values: Values, width: int, outputs: int, inputs: int) -> list[int]:
        rows, columns = values.scale_shape(outputs, inputs)
        zeros = [] if values.symmetric else [columns * int32_bytes(rows, values.num_bits)]
        order = [4 * inputs] if values.actorder in (True, "group", "dynamic") else []
        packed = outputs * int32_bytes(inputs, values.num_bits)
        return [packed, width * rows * columns, _SHAPE_BYTES, *zeros, *order, *self._input_scales(width)]

    def _input_scales(self, width: int) -> list[int]:
        if self.input_activations is None or self.input_activations.dynamic:
            return []
        return [width] if self.input_activations.symmetric else [width, 1]


class Config(Section):
    config_groups: dict[str, Group] = Field(default={})
    ignore: list[str] = Field(default=[])
    format: str = "pack-quantized"
    sparsity_config: dict[str, Any] = Field(default={})
    kv_cache_scheme: dict[str, Any] = Field(default={})

    def scheme(self) -> Scheme:
        for format in (self.format, self.sparsity_config.get("format") or "dense"):
            if re.search("sparse|marlin", str(format)):
                raise Unmodelled(f"compressed-tensors in the {format} format")
        groups = [] if self.format in ("dense", "fakequant") else list(self.config_groups.values())
        targets = [(target, group) for group in groups for target in group.targets]
        # A name is more specific than a pattern, and a pattern than a class.
        targets.sort(key=lambda item: (item[0] in ("Linear", "Embedding"), item[0].startswith("re:"), item[0]))
        choices = [(_matching([target]), group) for target, group in targets]
        is_ignored = _matching(self.ignore)

        def rule(weight: Weight) -> Weight:
            group = next((group for matches, group in choices if matches(weight)), None)
            return group.store(weight, self.format) if group and not is_ignored(weight) else weight

        note = "The config's kv_cache_scheme is not applied: --kv_dtype sets the cache's dtype."
        return Scheme("compressed-tensors", each(rule), notes=(note,) if self.kv_cache_scheme else ())


def _matching(entries: Sequence[str]) -> Callable[[Weight], bool]:
    """Make a test for targets: module names, class names, and patterns that start with `re:`."""
    exact = set(entries)
    patterns = [re.compile(entry.removeprefix("re:")) for entry in entries if entry.startswith("re:")]

    def matches(weight: Weight) -> bool:
        if ("Embedding" if weight.role == "embedding" else "Linear") in exact and not is_router(weight):
            return True
        return any(name in exact or any(item.match(name) for item in patterns) for name in saved_names(weight))

    return matches
