"""The 8-bit and 4-bit float formats."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from functools import partial
from typing import Literal

from pydantic import AliasChoices, Field, PositiveInt

from llmmem import Weight
from llmmem_estimators.quantization.config_base import Section, Unmodelled
from llmmem_estimators.quantization.names import is_expert, is_projection, listed_in, saved_names
from llmmem_estimators.quantization.packing import Layout, ceil_div, pack
from llmmem_estimators.quantization.scheme import Scheme, each


def _mxfp4(outputs: int, inputs: int) -> list[int]:
    # A one-byte exponent for 32 values (transformers 5.27.1: `integrations/mxfp4.py`).
    blocks = outputs * ceil_div(inputs, 32)
    return [16 * blocks, blocks]


def _nvfp4(outputs: int, inputs: int) -> list[int]:
    # An fp8 scale for 16 values, fp32 ones for weight and input (vLLM 0094cb9b: `compressed_tensors_w4a4_nvfp4.py`).
    blocks = outputs * ceil_div(inputs, 16)
    return [8 * blocks, blocks, 4, 4]


def _projections(name: str, layout: Layout, skip: Sequence[str] = ()) -> Scheme:
    is_skipped = listed_in(skip)

    def rule(weight: Weight) -> Weight:
        return pack(weight, name, layout) if is_projection(weight) and not is_skipped(weight) else weight

    return Scheme(name, each(rule))


def nvfp4() -> Scheme:
    return _projections("nvfp4", _nvfp4)


def mxfp4() -> Scheme:
    """The experts alone, as in transformers. A model that has none is taken as other tools quantize it."""

    def store(weights: Sequence[Weight]) -> list[Weight]:
        scheme = Mxfp4Config().scheme() if any(map(is_expert, weights)) else _projections("mxfp4", _mxfp4)
        return scheme.store(weights)

    return Scheme("mxfp4", store, notes=("mxfp4 takes the experts, or every projection of a model with none.",))


class Mxfp4Config(Section):
    modules_to_not_convert: list[str] = Field(default=[])

    def scheme(self) -> Scheme:
        is_skipped = listed_in(self.modules_to_not_convert)

        def rule(weight: Weight) -> Weight:
            return pack(weight, "mxfp4", _mxfp4) if is_expert(weight) and not is_skipped(weight) else weight

        note = "transformers unpacks mxfp4 to bf16 below compute capability 7.5, or without Triton and kernels."
        return Scheme("mxfp4", each(rule), notes=(note,))


class Fp8Config(Section):
    # transformers 5.27.1: `utils/quantization_config.py`, `integrations/finegrained_fp8.py`
    weight_block_size: tuple[PositiveInt, PositiveInt] | None = (128, 128)
    scale_fmt: Literal["float", "ue8m0"] = "float"
    activation_scheme: str = "dynamic"
    expert_dtype: Literal["fp8", "fp4"] = "fp8"
    modules_to_not_convert: list[str] = Field(
        default=[], validation_alias=AliasChoices("modules_to_not_convert", "ignored_layers")
    )
    modules_to_convert: list[str] = Field(default=[])

    def scheme(self) -> Scheme:
        is_skipped, is_added = listed_in(self.modules_to_not_convert), listed_in(self.modules_to_convert)

        def rule(weight: Weight) -> Weight:
            if is_skipped(weight):
                return weight
            if weight.role == "embedding" and is_added(weight):
                return weight.quantized("fp8", [weight.count, 4])
            if is_expert(weight) and self.expert_dtype == "fp4":
                return pack(weight, "mxfp4", _mxfp4)
            return pack(weight, "fp8", self._layout) if is_projection(weight) else weight

        note = "transformers unpacks fp8 to bf16 below compute capability 8.9."
        return Scheme("fp8", each(rule), notes=(note,), spares_fp32_modules=True)

    def _layout(self, outputs: int, inputs: int) -> list[int]:
        scales = 4
        if self.weight_block_size:
            rows, columns = self.weight_block_size
            scales = ceil_div(outputs, rows) * ceil_div(inputs, columns) * (1 if self.scale_fmt == "ue8m0" else 4)
        return [outputs * inputs, scales, *([4] if self.activation_scheme == "static" else [])]


class Mxfp8Config(Fp8Config):
    weight_block_size: tuple[PositiveInt, PositiveInt] | None = (1, 32)
    scale_fmt: Literal["float", "ue8m0"] = "ue8m0"


class FbgemmConfig(Section):
    modules_to_not_convert: list[str] = Field(default=[])

    def scheme(self) -> Scheme:
        # An fp32 scale a row (transformers 5.27.1: `integrations/fbgemm_fp8.py`).
        return _projections("fp8", lambda outputs, inputs: [outputs * inputs, 4 * outputs], self.modules_to_not_convert)


class ModeloptConfig(Section):
    quant_algo: str = "no quant_algo"
    ignore: list[str] = Field(default=[], validation_alias=AliasChoices("ignore", "exclude_modules"))

    def scheme(self) -> Scheme:
        name = self.quant_algo.lower()
        # fp8 has one fp32 scale for the weight and one for the input.
        layouts: dict[str, Layout] = {"nvfp4": _nvfp4, "fp8": lambda outputs, inputs: [outputs * inputs, 4, 4]}
        if name not in layouts:
            raise Unmodelled(f"modelopt with {self.quant_algo}")
        return Scheme(name, each(partial(self._rule, name, layouts[name])))

    def _rule(self, name: str, layout: Layout, weight: Weight) -> Weight:
        ignored = any(fnmatchcase(saved, pattern) for saved in saved_names(weight) for pattern in self.ignore)
        return pack(weight, name, layout) if is_projection(weight) and not ignored else weight
