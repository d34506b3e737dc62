"""peft's `adapter_config.json` (peft 0.22.0: `tuners/lora/config.py`)."""

from collections.abc import Mapping
from typing import Any

from llmmem import ConfigReader, Reading, Registry, Section, hookimpl

_HARMLESS = """task_type auto_mapping peft_version inference_mode lora_alpha alpha_pattern fan_in_fan_out use_rslora
    init_lora_weights layers_pattern megatron_core qalora_group_size loftq_config eva_config corda_config astra_config
    lora_ga_config runtime_config ensure_weight_tying"""
_UNMODELLED = {
    "exclude_modules": "every layer that matches gets adapters, so the estimate errs high",
    "modules_to_save trainable_token_indices": "these train in full as well, so the estimate errs low",
    "bias lora_bias": "biases that train are not counted, so the estimate errs a little low",
    "use_dora": "DoRA is sized as LoRA, so the estimate errs low",
    "rank_pattern": "every adapter has the rank r",
    "target_parameters layer_replication": "these adapters and layers are not counted, so the estimate errs low",
    "use_qalora use_bdlora alora_invocation_tokens megatron_config arrow_config kasa_config velora_config "
    "monteclora_config": "this variant is sized as plain LoRA",
}


class PeftReader(ConfigReader):
    name = "peft"
    order = 10

    def claims(self, document: Mapping[str, Any]) -> bool:
        return "peft_type" in document or {"r", "target_modules"} <= document.keys()

    def read(self, config: Section, reading: Reading) -> None:
        reading.model = config.text("base_model_name_or_path")
        reading.revision = config.text("revision")
        kind = config.text("peft_type") or "LORA"
        if kind.upper() != "LORA":
            config.warn("peft_type", f"{kind[:40]} is sized as LoRA")
        reading.defaults["lora_rank"] = 8
        reading.set(
            lora_rank=config.count("r"), lora_dropout=config.number("lora_dropout"), lora_targets=_targets(config)
        )
        if config.words("layers_to_transform"):  # 0 is a layer here, so it cannot go with the switches
            config.warn("layers_to_transform", "every layer gets adapters, so the estimate errs high")
        config.unmodelled(_UNMODELLED)
        config.harmless(_HARMLESS)


def _targets(config: Section) -> list[str]:
    """peft takes a lone string for a regular expression, and no list for its own choice for the architecture."""
    targets = config.words("target_modules")
    if targets and (isinstance(config.raw("target_modules"), list) or targets == ["all-linear"]):
        return targets
    config.warn("target_modules", "with no plain list every linear layer is adapted; see --lora_targets")
    return ["all-linear"]


@hookimpl
def llmmem_register(registry: Registry) -> None:
    registry.config_readers.append(PeftReader())
