"""Making sure that the weights are in types that a GGUF can hold."""

import re

from llmmem import EmptyModel, InputError, look_up, registered

_GGUF_TYPE = re.compile(r"[it]?q\d\w*|b?f(?:16|32)|mxfp4")


def require_gguf_type(model: EmptyModel) -> None:
    name = model.resolved.get("quantization")
    if name and not _GGUF_TYPE.fullmatch(name):
        is_stated = model.metadata.get("quantization_config")
        raise InputError(
            f"llama.cpp does not run {name} weights. Give a GGUF type, such as --quantization q4_k_m"
            f"{', with --set quantization_config=null' if is_stated else ''}."
        )


def convert(model: EmptyModel) -> None:
    """Give a model that is not a GGUF yet the records that it would have as one."""
    require_gguf_type(model)
    if not model.resolved.get("quantization"):
        model.weights = look_up(registered().weight_formats, "f16", "--quantization")(model.weights, model.settings)
        model.resolved["quantization"] = "f16"
        model.assume("No GGUF type was given, so the model is converted to f16; try --quantization q4_k_m or q8_0.")
    model.assume("llama.cpp is taken to support this architecture.")
