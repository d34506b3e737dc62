"""Shape flags beside a named model, as changes to its config."""

from typing import Any

from llmmem import EmptyModel, InputError, ModelSettings, Settings
from llmmem_loaders.shape.dimensions import check_heads, check_topk, checked_kv_heads
from llmmem_loaders.shape.settings import ShapeSettings

# What transformers' configs call each dimension, Llama's or Mixtral's word first. Their own aliases cover the rest.
FIELDS = {
    "hidden_size": ("hidden_size",),
    "num_layers": ("num_hidden_layers",),
    "num_heads": ("num_attention_heads",),
    "num_kv_heads": ("num_key_value_heads", "num_kv_heads"),
    "intermediate_size": ("intermediate_size", "n_inner", "ffn_dim", "ffn_hidden_size"),
    "vocab_size": ("vocab_size",),
    "tied_embeddings": ("tie_word_embeddings",),
    "num_experts": ("num_local_experts", "num_experts", "n_routed_experts"),
    "expert_interval": ("decoder_sparse_step", "expert_layer_period"),
    "topk": ("num_experts_per_tok", "top_k_experts"),
}
_RATIOS = {"kv_size_ratio": "num_kv_heads", "ffn_expansion_factor": "intermediate_size"}


def config_changes(model: EmptyModel) -> dict[str, Any]:
    asked = model.settings[ShapeSettings]
    whole = _config_of(model, min(asked.model_fields_set))
    config = getattr(whole, "text_config", None) or whole
    flags = {_field(model, config, flag): flag for flag in sorted(asked.model_fields_set)}
    refuse_set(model.settings, flags)
    width = asked.hidden_size or getattr(config, "hidden_size", 0)
    values = {**asked.model_dump(), "intermediate_size": asked.mlp_width(width)}
    changes = {field: values[_RATIOS.get(flag, flag)] for field, flag in flags.items()}
    if hasattr(config, "num_attention_heads"):
        changes |= _attention_changes(asked, config, width)
    if asked.vocab_size and (getattr(config, "pad_token_id", None) or 0) >= asked.vocab_size:
        changes["pad_token_id"] = None
    if asked.mlp_width(width) and vars(config).get("moe_intermediate_size"):
        raise InputError(
            f"{model.name} has one MLP width for its experts and another for the rest. "
            "Give --set moe_intermediate_size=N or --set intermediate_size=N instead."
        )
    if asked.topk or asked.num_experts is not None:
        _check_routing(model, config, changes)
    if config is whole:
        return changes
    # A model with towers says at both levels whether its head is tied.
    tied = {field: value for field, value in changes.items() if field in FIELDS["tied_embeddings"]}
    return {f"text_config.{field}": value for field, value in changes.items()} | tied


def refuse_set(settings: Settings, flags_by_field: dict[str, str]) -> None:
    for field in sorted(flags_by_field.keys() & settings[ModelSettings].set.keys()):
        raise InputError(
            f"--set {field} and the shape flags set the same dimension. Give --{flags_by_field[field]} alone."
        )


def _config_of(model: EmptyModel, flag: str) -> Any:
    config = getattr(model, "config", None) if model.library == "transformers" else None
    if config is None:
        raise InputError(
            f"--{flag} changes a transformers config, and {model.name} has none. "
            "Leave out the flag or the model, or pass a constructor argument with --set KEY=VALUE."
        )
    if getattr(config, "is_encoder_decoder", False):
        raise InputError(f"--{flag} is for one stack of layers, and {model.name} has two. Use --set KEY=VALUE.")
    return config


def _field(model: EmptyModel, config: Any, flag: str) -> str:
    field = _find(config, _RATIOS.get(flag, flag))
    if field is None:
        cure = "Change the dimensions instead" if flag == "model_size" else "Leave out the flag"
        raise InputError(
            f"--{flag} cannot change {model.name}: its config has no such field. "
            f"{cure}, or leave out the model to build a new one from the shape flags."
        )
    return field


def _find(config: Any, flag: str) -> str | None:
    """A config keeps any key that its file has, but the model reads only those that the class declares."""
    kind = type(config)
    declared = {*getattr(kind, "__dataclass_fields__", ()), *getattr(kind, "attribute_map", ())}
    is_known = kind.__module__.startswith("transformers.") and "__annotations__" in vars(kind)
    return next(
        (field for field in FIELDS.get(flag, ()) if (field in declared if is_known else hasattr(config, field))), None
    )


def _attention_changes(asked: ShapeSettings, config: Any, width: int) -> dict[str, Any]:
    """The KV heads and the heads' width follow the query heads, where the config has them in step."""
    old_heads = config.num_attention_heads
    heads = asked.num_heads or old_heads
    changes = {}
    if (field := _find(config, "num_kv_heads")) and (asked.num_heads or asked.kv_heads(heads)):
        old = vars(config).get(field) or old_heads  # getattr raises where the value differs from layer to layer
        if old != old_heads and heads % old and not asked.kv_heads(heads):
            raise InputError(f"--num_heads {heads} is no multiple of this model's {old} KV heads. Add --num_kv_heads.")
        changes[field] = checked_kv_heads(asked, heads, heads if old == old_heads else old)
    if asked.num_heads or asked.hidden_size:
        head_dim = vars(config).get("head_dim")
        if not head_dim or head_dim * old_heads == config.hidden_size:
            check_heads(width, heads, is_rotary=bool(getattr(config, "rope_parameters", None)))
            changes |= {"head_dim": width // heads} if head_dim else {}
    return changes


def _check_routing(model: EmptyModel, config: Any, changes: dict[str, Any]) -> None:
    fields = [_field(model, config, flag) for flag in ("topk", "num_experts")]
    check_topk(*(changes.get(field, getattr(config, field)) or 0 for field in fields))
