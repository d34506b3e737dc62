"""The formats that `--quantization` and `--dtypes` can name."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from llmmem import Settings, Weight
from llmmem_estimators.quantization import bitsandbytes, floats, gguf, gguf_mixes
from llmmem_estimators.quantization.gptq_awq import AwqConfig, GptqConfig
from llmmem_estimators.quantization.scheme import Scheme
from llmmem_estimators.quantization.settings import OPTIONS, QLoraSettings, QuantizationSettings


def given_options(settings: Settings) -> dict[str, Any]:
    flags = settings[QuantizationSettings]
    return {option: getattr(flags, option) for option in OPTIONS if getattr(flags, option)}


@dataclass(frozen=True)
class Format:
    """A built-in entry of `Registry.weight_formats`."""

    make: Callable[..., Scheme]
    options: tuple[str, ...] = ()
    """The settings that `make` takes as keywords."""

    def scheme(self, settings: Settings) -> Scheme:
        given = given_options(settings) | ({"double_quant": True} if settings[QLoraSettings].qlora else {})
        return self.make(**{option: given[option] for option in self.options if option in given})

    def __call__(self, weights: Sequence[Weight], settings: Settings) -> list[Weight]:
        return self.scheme(settings).apply(weights, settings)


BUILT_IN = {
    "int8": Format(partial(bitsandbytes.scheme, "int8")),
    "nf4": Format(partial(bitsandbytes.scheme, "nf4"), ("double_quant",)),
    "fp4": Format(partial(bitsandbytes.scheme, "fp4"), ("double_quant",)),
    "int4": Format(partial(bitsandbytes.scheme, "nf4"), ("double_quant",)),
    "gptq": Format(lambda **options: GptqConfig(**options).scheme(), ("bits", "group_size")),
    "awq": Format(lambda **options: AwqConfig(**options).scheme(), ("bits", "group_size")),
    "fp8": Format(lambda: floats.Fp8Config().scheme()),
    "mxfp4": Format(floats.mxfp4),
    "nvfp4": Format(floats.nvfp4),
    **{mix: Format(partial(gguf.scheme, mix)) for mix in gguf_mixes.BASE_TYPES},
    **{alias: Format(partial(gguf.scheme, mix)) for alias, mix in gguf_mixes.ALIASES.items()},
}
