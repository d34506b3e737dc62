"""Finding a model's `quantization_config`, and reading it into a scheme."""

import re
from typing import Any

from pydantic import ValidationError

from llmmem import EmptyModel, InputError, ModelSettings
from llmmem_estimators.quantization import bitsandbytes, compressed_tensors, floats, gptq_awq
from llmmem_estimators.quantization.config_base import Unmodelled
from llmmem_estimators.quantization.scheme import Scheme

_KEYS = ("quantization_config", "compression_config")  # compressed-tensors once used the second
_READERS: dict[str, Any] = {
    "bitsandbytes": bitsandbytes.Config,
    "gptq": gptq_awq.GptqConfig,
    "awq": gptq_awq.AwqConfig,
    "compressed-tensors": compressed_tensors.Config,
    "fp8": floats.Fp8Config,
    "mxfp8": floats.Mxfp8Config,
    "fbgemm_fp8": floats.FbgemmConfig,
    "mxfp4": floats.Mxfp4Config,
    "modelopt": floats.ModeloptConfig,
}


def stated_scheme(model: EmptyModel) -> Scheme | None:
    """Return the scheme that the model's config states, if it states one."""
    key, config = _find(model)
    if not config:
        return None
    cure = f"--set {key}=null sizes it unquantized, or as --quantization says"
    if not isinstance(config, dict):
        raise InputError(f"The {key} of {model.name} is not a JSON object. Correct it; or {cure}.")
    try:
        return _read(config)
    except Unmodelled as error:
        raise InputError(
            f"{model.name} is quantized by {error}, whose storage is not known. {cure}, "
            "and llmmem summary --library_name checkpoint reads the stored bytes from its files."
        ) from error
    except ValidationError as error:
        first = error.errors()[0]
        field, reason = ".".join(map(str, first["loc"])), first["msg"].removeprefix("Value error, ")
        raise InputError(f"{key}.{field} of {model.name} cannot be used ({reason}). Correct it; or {cure}.") from error
    except re.error as error:
        raise InputError(f"The {key} of {model.name} has a bad pattern ({error}). Correct it; or {cure}.") from error


def _find(model: EmptyModel) -> tuple[str, Any]:
    overrides = model.settings[ModelSettings].set
    # Setting a key to null switches off its copy under `text_config` too.
    keys = [key for key in _KEYS if overrides.get(key, True) is not None]
    sections = [section for section in (model.metadata, model.metadata.get("text_config")) if isinstance(section, dict)]
    return next(((key, section[key]) for section in sections for key in keys if section.get(key)), ("", None))


def _read(config: dict[str, Any]) -> Scheme:
    method = _method(config)
    if method not in _READERS:
        raise Unmodelled(method)
    if method == "modelopt" and isinstance(config.get("quantization"), dict):
        config = config["quantization"]
    scheme: Scheme = _READERS[method].model_validate(config).scheme()
    return scheme


def _method(config: dict[str, Any]) -> str:
    """Older configs have no `quant_method`."""
    if config.get("load_in_4bit") or config.get("load_in_8bit"):
        return "bitsandbytes"
    producer = config["producer"].get("name") if isinstance(config.get("producer"), dict) else None
    return str(config.get("quant_method") or producer or "a method that its config does not name").lower()
