"""What a transformers model says about its own structure."""

from typing import Any, Literal

from llmmem_loaders.transformers.inputs import text_config

_KEYS = {
    "hidden_size": ("hidden_size",),
    "num_heads": ("num_attention_heads",),
    "num_kv_heads": ("num_key_value_heads", "num_kv_heads", "num_attention_heads"),
    "head_dim": ("head_dim", "d_kv"),
    "vocab_size": ("vocab_size",),
    "topk": ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_top_k", "moe_k"),
    "max_positions": ("max_position_embeddings",),
}


def dimensions(config: Any) -> dict[str, int]:
    config = text_config(config)
    found = {}
    for name, keys in _KEYS.items():
        for value in (_read(config, key) for key in reversed(keys)):
            if isinstance(value, int) and value > 0:
                found[name] = value
    if _read(config, "multi_query") and not _read(config, "new_decoder_architecture"):
        found["num_kv_heads"] = 1
    if "hidden_size" in found and "num_heads" in found:
        found.setdefault("head_dim", found["hidden_size"] // found["num_heads"])
    return found


def _read(config: Any, key: str) -> Any:
    try:
        return getattr(config, key, None)
    except RuntimeError:  # the value differs from layer to layer
        return vars(config).get(key)


def split_plan(module: Any) -> dict[str, Literal["column", "row", "whole"]]:
    plan: dict[str, Literal["column", "row", "whole"]] = {}
    for pattern, style in (getattr(module, "_tp_plan", None) or {}).items():
        # A style that gathers its output or splits its input leaves the activations whole, which structure handles.
        if isinstance(style, str) and style.removeprefix("packed_") in ("colwise", "rowwise"):
            plan[pattern] = "column" if "colwise" in style else "row"
    return plan


def is_transposed(experts: Any, found: dict[str, int]) -> bool:
    """Whether a stack holds its matrices as (inputs, outputs)."""
    if hasattr(experts, "is_transposed"):
        return bool(experts.is_transposed)
    first = next(experts.parameters())
    return bool(first.shape[1] == found.get("hidden_size") != first.shape[2])
