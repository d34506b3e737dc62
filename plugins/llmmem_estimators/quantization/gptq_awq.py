"""GPTQ and AWQ: integers packed into 32-bit words, with an fp16 scale and a zero point for each group."""

import re
from functools import partial
from typing import Any

from pydantic import AliasChoices, Field

from llmmem import Weight
from llmmem_estimators.quantization.config_base import Section
from llmmem_estimators.quantization.names import block_index, in_tower, is_projection, listed_in, saved_names
from llmmem_estimators.quantization.packing import groups_in, int32_bytes, pack
from llmmem_estimators.quantization.scheme import Scheme, each
from llmmem_estimators.quantization.settings import Bits, GroupSize


def _awq(bits: int, group_size: int, outputs: int, inputs: int) -> list[int]:
    # qweight, qzeros, scales (AutoAWQ 88e4c76: `linear/gemm.py`)
    groups = groups_in(inputs, group_size)
    return [inputs * int32_bytes(outputs, bits), groups * int32_bytes(outputs, bits), 2 * groups * outputs]


def _gptq(bits: int, group_size: int, outputs: int, inputs: int) -> list[int]:
    # Packed along the inputs, and with g_idx whatever desc_act says (AutoGPTQ 9f7d370: `qlinear_cuda_old.py`).
    return [outputs * int32_bytes(inputs, bits), *_awq(bits, group_size, outputs, inputs)[1:], 4 * inputs]


def _is_calibrated(weight: Weight) -> bool:
    """Both are calibrated on text, block by block, so they reach only the language model's blocks."""
    return is_projection(weight) and block_index(weight) is not None and not in_tower(weight)


class Override(Section):
    bits: Bits | None = None
    group_size: GroupSize | None = None


class _Grouped(Section):
    bits: Bits = Field(4, validation_alias=AliasChoices("bits", "w_bit"))
    group_size: GroupSize = Field(128, validation_alias=AliasChoices("group_size", "q_group_size"))
    modules_to_not_convert: list[str] = Field(default=[])

    @property
    def options(self) -> dict[str, Any]:
        return {"bits": self.bits, "group_size": self.group_size}


class AwqConfig(_Grouped):
    def scheme(self) -> Scheme:
        is_skipped = listed_in(self.modules_to_not_convert)
        layout = partial(_awq, self.bits, self.group_size)

        def rule(weight: Weight) -> Weight:
            return pack(weight, "awq", layout) if _is_calibrated(weight) and not is_skipped(weight) else weight

        return Scheme("awq", each(rule), self.options, spares_fp32_modules=True)


class GptqConfig(_Grouped):
    lm_head: bool = False
    dynamic: dict[str, Override] = Field(default={})
    modules_in_block_to_quantize: list[list[str] | str] = Field(default=[])

    def scheme(self) -> Scheme:
        steps = [[step] if isinstance(step, str) else step for step in self.modules_in_block_to_quantize]
        is_wanted = listed_in(name for step in steps for name in step)
        is_skipped = listed_in(self.modules_to_not_convert)

        def is_taken(weight: Weight) -> bool:
            if weight.role == "head":
                return self.lm_head and not weight.aliases
            return _is_calibrated(weight) and (not steps or is_wanted(weight)) and not is_skipped(weight)

        overrides = [
            (re.compile(re.sub(r"^[+-]:", "", pattern)), None if pattern.startswith("-:") else override)
            for pattern, override in self.dynamic.items()
        ]

        def rule(weight: Weight) -> Weight:
            # The first pattern of `dynamic` that matches decides; one that starts with `-:` leaves the layer dense.
            names = saved_names(weight)
            own = next((item for pattern, item in overrides if any(map(pattern.match, names))), Override())
            if own is None or not is_taken(weight):
                return weight
            return pack(weight, "gptq", partial(_gptq, own.bits or self.bits, own.group_size or self.group_size))

        return Scheme("gptq", each(rule), self.options)
