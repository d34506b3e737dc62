"""How bitsandbytes stores weights (bitsandbytes 0.50.2: `functional.py`, `nn/modules.py`)."""

from collections.abc import Sequence
from typing import Literal

from llmmem import Weight
from llmmem_estimators.quantization.config_base import Section, Unmodelled
from llmmem_estimators.quantization.names import block_index, listed_in
from llmmem_estimators.quantization.packing import ceil_div
from llmmem_estimators.quantization.scheme import Scheme, each

BLOCK = 64  # weights that share one scale
CODEBOOK_BYTES = 16 * 4


def int8_parts(weight: Weight) -> list[int]:
    return [weight.count, 4 * weight.outputs]


def four_bit_parts(weight: Weight, double_quant: bool, block: int = BLOCK) -> list[int]:
    packed, blocks = ceil_div(weight.count, 2), ceil_div(weight.count, block)
    if not double_quant:
        return [packed, 4 * blocks, CODEBOOK_BYTES]
    # The scales are 8-bit in turn, with their own scales, a 256-entry codebook and an offset.
    return [packed, blocks, CODEBOOK_BYTES, 4 * ceil_div(blocks, 256), 256 * 4, 4]


def _taken(weights: Sequence[Weight], skip: list[str] | None) -> set[str]:
    """A skip list replaces the default one: the head and the last layer (transformers 5.27.1: `quantizers/base.py`)."""
    layers = [weight for weight in weights if weight.role in ("linear", "head") and not weight.aliases]
    if skip is not None:
        is_skipped = listed_in(skip)
        return {weight.name for weight in layers if not is_skipped(weight)}
    last = next((weight for weight in reversed(weights) if not weight.is_buffer and weight.module), None)
    if last and block_index(last) is not None:
        last = None  # a pipeline stage or a checkpoint's header can end inside a block
    return {weight.name for weight in layers if weight.role == "linear" and weight is not last}


def scheme(name: str, double_quant: bool = False, skip: list[str] | None = None) -> Scheme:
    def pack(weight: Weight) -> Weight:
        return weight.quantized(name, int8_parts(weight) if name == "int8" else four_bit_parts(weight, double_quant))

    def store(weights: Sequence[Weight]) -> list[Weight]:
        taken = _taken(weights, skip)
        return each(lambda weight: pack(weight) if weight.name in taken else weight)(weights)

    options = {} if name == "int8" else {"double_quant": double_quant}
    return Scheme(name, store, options, spares_fp32_modules=True, plain_layers_only=True)


class Config(Section):
    # transformers 5.27.1: `utils/quantization_config.py`
    load_in_8bit: bool = False
    load_in_4bit: bool = False
    bnb_4bit_quant_type: Literal["fp4", "nf4"] = "fp4"
    bnb_4bit_use_double_quant: bool = False
    llm_int8_skip_modules: list[str] | None = None
    llm_int8_has_fp16_weight: bool = False

    def scheme(self) -> Scheme:
        if self.load_in_8bit == self.load_in_4bit:
            raise Unmodelled("bitsandbytes with both or neither of load_in_4bit and load_in_8bit")
        if self.load_in_8bit and self.llm_int8_has_fp16_weight:
            raise Unmodelled("bitsandbytes with llm_int8_has_fp16_weight")
        name = "int8" if self.load_in_8bit else self.bnb_4bit_quant_type
        return scheme(name, self.bnb_4bit_use_double_quant, self.llm_int8_skip_modules)
