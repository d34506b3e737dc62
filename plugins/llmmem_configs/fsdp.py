"""The `fsdp_config` of accelerate, axolotl and Trainer (accelerate 1.16.0: `utils/dataclasses.py`)."""

from collections.abc import Mapping
from typing import Any

from llmmem import ConfigReader, Reading, Registry, Section, hookimpl

_MARKS = ("transformer_layer_cls_to_wrap", "auto_wrap_policy", "reshard_after_forward", "backward_prefetch")
# In the order of torch's `ShardingStrategy`, whose numbers older files hold.
_NAMED = {
    "full_shard": "full",
    "shard_grad_op": "grad_op",
    "no_shard": "none",
    "hybrid_shard": "hybrid",
    "hybrid_shard_zero2": "hybrid_zero2",
}
_STRATEGIES = _NAMED | {str(number): name for number, name in enumerate(_NAMED.values(), 1)}
_STRATEGIES |= {"true": "full", "false": "grad_op"}
_PREFETCH = {"backward_pre": "backward", "backward_post": "none", "no_prefetch": "none"}
_HARMLESS = """*state_dict_type *sync_module_states *cpu_ram_efficient_loading *use_orig_params
    *transformer_layer_cls_to_wrap *cpu_offload_pin_memory xla_fsdp_settings"""
_UNMODELLED = {
    "*min_num_params": "each block is taken to be one unit, whatever its size",
    "*activation_checkpointing_offload": "activations are taken to stay on the GPU, so the estimate errs high",
    "*ignored_modules": "every module is taken to be sharded, so the estimate errs low",
    "xla xla_fsdp_v2 xla_fsdp_grad_ckpt": "llmmem knows GPUs only",
}


def _spelled(*keys: str) -> list[str]:
    return [prefix + key for key in keys for prefix in ("fsdp_", "")]


class FsdpReader(ConfigReader):
    name = "fsdp"
    order = 70

    def claims(self, document: Mapping[str, Any]) -> bool:
        return any(key in document for key in _spelled(*_MARKS))

    def read(self, config: Section, reading: Reading) -> None:
        reading.defaults["fsdp"] = 2  # transformers 5.27.1: `training_args.py`
        reading.set(fsdp=config.count(*_spelled("version")))
        if config.flag(*_spelled("offload_params", "cpu_offload")):
            reading.set(offload="all")
        if config.flag(*_spelled("activation_checkpointing")):
            reading.set(gradient_checkpointing=True)
        _read_sharding(config, reading)
        _read_prefetch(config, reading)
        _read_dtypes(config, reading)
        if (config.text(*_spelled("auto_wrap_policy")) or "").lower() not in ("", "transformer_based_wrap"):
            config.warn("auto_wrap_policy", "each block is taken to be one unit; larger units take more")
        if config.flag(*_spelled("limit_all_gathers")) is False:
            config.warn("limit_all_gathers", "with no limit, gathers can pile up, so the estimate errs low")
        config.unmodelled(_UNMODELLED)
        config.harmless(_HARMLESS)


def _read_sharding(config: Section, reading: Reading) -> None:
    strategy = config.choice(_STRATEGIES, *_spelled("sharding_strategy", "reshard_after_forward"))
    if strategy == "hybrid_zero2":
        config.warn("sharding_strategy", "HYBRID_SHARD_ZERO2 is sized as HYBRID_SHARD, so the estimate errs low")
    if strategy == "none":
        reading.settings["fsdp"] = None
        reading.notes.append(f"NO_SHARD in {reading.file} is sized as DDP.")
    elif strategy:
        reading.set(fsdp_sharding=strategy.removesuffix("_zero2"))


def _read_prefetch(config: Section, reading: Reading) -> None:
    backward = config.choice(_PREFETCH, *_spelled("backward_prefetch", "backward_prefetch_policy"))
    chosen = "forward" if config.flag(*_spelled("forward_prefetch")) else backward

    def for_first_version(job: Mapping[str, Any]) -> dict[str, Any]:
        """accelerate prefetches only when asked to, unlike torch, and passes over both keys for FSDP2."""
        return {"fsdp_prefetch": chosen or "none"} if job.get("fsdp") == 1 else {}

    reading.rules.append(for_first_version)


def _read_dtypes(config: Section, reading: Reading) -> None:
    dtypes = {"fp32": "no", "bf16": "bf16", "fp16": "fp16"}
    reading.set(mixed_precision=config.choice(dtypes, *_spelled("mixed_precision_policy")))


@hookimpl
def llmmem_register(registry: Registry) -> None:
    registry.config_readers.append(FsdpReader())
