"""A scheme is a format with its options fixed, whether by flags or by a model's config."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from llmmem import ModelSettings, Settings, Weight

Store = Callable[[Sequence[Weight]], list[Weight]]

_HALVES = ("bfloat16", "float16")


@dataclass(frozen=True)
class Scheme:
    name: str
    """As `--quantization` spells it, where it can."""
    store: Store
    """Turns dense records into stored ones."""
    options: Mapping[str, Any] = field(default_factory=dict)
    """The settings that it has a value for."""
    notes: tuple[str, ...] = ()
    spares_fp32_modules: bool = False
    """Whether the modules that a model asks to keep in fp32 are left unquantized."""
    plain_layers_only: bool = False
    """Whether subclasses of `nn.Linear`, and fused experts, are left unquantized."""

    def apply(self, weights: Sequence[Weight], settings: Settings, fp32_names: Collection[str] = ()) -> list[Weight]:
        dtype = held_dtype(weights, settings)
        # A 16-bit model has reasons for whatever it holds in fp32.
        is_half = main_dtype(weights) in _HALVES
        dense = [
            weight if _is_fp32(weight) and (is_half or weight.name in fp32_names) else weight.cast(dtype)
            for weight in weights
        ]
        stored = self.store(dense)
        if not self.spares_fp32_modules or dtype == "float32":
            return stored
        return [before if _is_fp32(before) else after for before, after in zip(dense, stored, strict=True)]


def each(rule: Callable[[Weight], Weight]) -> Store:
    """Make a store of a rule for one weight. It sees only the matrices that hold floats."""
    return lambda weights: [rule(weight) if is_matrix(weight) else weight for weight in weights]


def is_float(weight: Weight) -> bool:
    return not weight.is_buffer and weight.count > 0 and "float" in weight.dtype


def is_matrix(weight: Weight) -> bool:
    return is_float(weight) and weight.role != "other"


def main_dtype(weights: Sequence[Weight]) -> str:
    """The dtype that most of the model's values have, or are unpacked to."""
    counts = Counter({"float32": 0})
    for weight in filter(is_float, weights):
        counts[weight.dtype] += weight.count
    return counts.most_common(1)[0][0]


def held_dtype(weights: Sequence[Weight], settings: Settings) -> str:
    """The dtype of what a quantized model leaves dense."""
    if (dtype := main_dtype(weights)) in _HALVES:
        return dtype
    return "float32" if settings[ModelSettings].precision == "fp32" else "float16"


def _is_fp32(weight: Weight) -> bool:
    return weight.dtype == "float32" and weight.format is None
