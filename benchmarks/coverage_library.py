"""Whether transformers can itself build and run a type's default config. Nothing here uses llmmem."""

import copy
import mmap

import torch
import transformers
from transformers.models.auto import modeling_auto

# Some default configs leave these as None, and then cannot be built or run.
USUAL = {
    "vocab_size": 32_000,
    "head_dim": 128,
    "num_key_value_heads": 8,
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "attn_layer_indices": [1],
    "pad_token_id": 1,
    "mask_token_id": 3,
    "image_token_id": 4,
    "image_token_index": 4,
    "video_token_index": 4,
}
TOKENS = 4


def unset_fields(model_type: str) -> dict:
    try:
        config = transformers.AutoConfig.for_model(model_type)
    except Exception:
        return {}

    def unset(section: object) -> dict:
        return {key: value for key, value in USUAL.items() if vars(section).get(key, 0) is None}

    nested = unset(config.text_config) if getattr(config, "text_config", None) else {}
    is_causal = model_type in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    role = {"is_decoder": True} if is_causal and vars(config).get("is_decoder") is False else {}
    return unset(config) | role | ({"text_config": nested} if nested else {})


def obstacle(model_type: str, architecture: str, fields: dict) -> str | None:
    """Say why transformers fails. Only language models are run, since token ids are all that they may ask for."""
    kind = getattr(transformers, architecture)
    try:
        config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(fields))
        parts = [config, *(getattr(config, name, None) for name in config.sub_configs)]
        with torch.device("meta"):
            own = next((part for part in parts if type(part) is kind.config_class), config)
            model = kind._from_config(own, experts_implementation="eager")  # the CPU's grouped product is fussy
    except Exception as error:
        return f"does not build: {_brief(error)}"
    if model_type in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        return _real_run(model)
    if model_type in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
        decoder = model.get_decoder()
        return _real_run(decoder) if decoder not in (model, model.base_model) else None
    return None


def _real_run(model: torch.nn.Module) -> str | None:
    """Run at full size on the CPU. All weights share one stretch of zeros, which the system never has to store."""
    size = max(item.nbytes for item in model.parameters())
    zeros = torch.frombuffer(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE), dtype=torch.uint8)
    for layer in model.modules():
        for name, item in layer.named_parameters(recurse=False):
            setattr(layer, name, torch.nn.Parameter(zeros[: item.nbytes].view(item.dtype).view(item.shape), False))
        for name, item in layer.named_buffers(recurse=False):
            setattr(layer, name, torch.zeros_like(item, device="cpu"))
    rows = getattr(model.config, "num_codebooks", 1)
    try:
        with torch.no_grad():
            model.eval()(input_ids=torch.full((rows, TOKENS), 5))
    except Exception as error:
        return f"does not run: {_brief(error)}"
    return None


def _brief(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:140]}"
