"""transformers' `TrainingArguments` (transformers 5.27.1: `training_args.py`), which other frameworks' files hold."""

import re
from collections.abc import Mapping
from functools import partial
from typing import Any

from llmmem import ConfigReader, Reading, Registry, Section, hookimpl

_OPTIMIZERS = {
    "adamw_torch": ("adamw", "foreach"),
    "adamw_torch_fused": ("adamw", "fused"),
    "adamw_apex_fused": ("adamw", "fused"),
    "adamw_hf": ("adamw", "loop"),
    "adamw_8bit": ("adamw_8bit", None),
    "adamw_bnb_8bit": ("adamw_8bit", None),
    "paged_adamw_8bit": ("paged_adamw_8bit", None),
    "paged_adamw_32bit": ("paged_adamw_32bit", None),
    "adafactor": ("adafactor", None),
    "lion_32bit": ("lion", None),
    "rmsprop": ("rmsprop", None),
    "sgd": ("sgd", None),
    "muon": ("muon", None),
}
_ATTENTION = {"sdpa": "sdpa", "eager": "eager"} | {f"flash_attention_{number}": "flash" for number in (2, 3, 4)}
_FSDP_OPTIONS = {"full_shard": "full", "shard_grad_op": "grad_op", "hybrid_shard": "hybrid"}
_HARMLESS = """output_dir overwrite_output_dir num_train_epochs max_steps learning_rate lr_scheduler* warmup_* tf32
    weight_decay adam_beta? adam_epsilon* max_grad_norm average_tokens_across_devices logging_* log_level*
    log_on_each_node include_num_input_tokens_seen include_tokens_per_second disable_tqdm report_to run_name project
    trackio_* eval_strategy evaluation_strategy eval_steps eval_delay eval_on_start prediction_loss_only save_*
    enable_jit_checkpoint push_to_hub hub_* load_best_model_at_end metric_for_best_model greater_is_better
    ignore_data_skip restore_callback_states_from_checkpoint full_determinism seed data_seed dataloader_* label_names
    remove_unused_columns train_sampling_strategy group_by_length length_column_name ddp_timeout ddp_backend debug
    ddp_find_unused_parameters ddp_broadcast_buffers ddp_bucket_cap_mb ddp_static_graph skip_memory_metrics do_train
    do_eval do_predict resume_from_checkpoint local_rank neftune_noise_alpha torch_compile_*"""
_UNMODELLED = {
    "torch_compile": "compiled graphs keep other activations, usually fewer",
    "fp8": "fp8 is sized as 16-bit",
    "auto_find_batch_size": "the batch is taken as given",
    "label_smoothing_factor": "smoothing takes further copies of the logits, so the estimate errs low",
    "optim_args optim_target_modules": "the optimizer is taken to have its usual state",
    "torch_empty_cache_steps": "the allocator is taken to keep its cache",
    "use_cache": "no KV cache is counted in training",
    "per_device_eval_batch_size eval_batch_size eval_accumulation_steps predict_with_generate *_full_eval": (
        "evaluation has a peak of its own"
    ),
}


class TrainerReader(ConfigReader):
    name = "trainer"
    order = 55

    def claims(self, document: Mapping[str, Any]) -> bool:
        return "per_device_train_batch_size" in document or "model_name_or_path" in document

    def read(self, config: Section, reading: Reading) -> None:
        reading.model = reading.model or config.text("model_name_or_path")
        reading.revision = config.text("model_revision", "revision_of_model")
        if config.flag("trust_remote_code"):
            reading.notes.append(f"trust_remote_code in {reading.file} is passed over: only the flag lets code run.")
        if reading.job == "train":
            reading.defaults.setdefault("micro_batch_size", 8)
        reading.set(
            micro_batch_size=config.count("per_device_train_batch_size"),
            gradient_accumulation_steps=config.count("gradient_accumulation_steps"),
            mixed_precision=next(iter([name for name in ("bf16", "fp16") if config.flag(name)]), None),
        )
        _read_checkpointing(config, reading)
        _read_kernels(config, reading)
        _read_optimizer(config, reading)
        _read_fsdp(config, reading)
        _read_deepspeed(config, reading)
        config.unmodelled(_UNMODELLED)
        config.harmless(_HARMLESS)


def _read_checkpointing(config: Section, reading: Reading) -> None:
    keys = ("gradient_checkpointing", "activation_checkpointing")
    if (config.text(*keys) or "").startswith(("offload", "unsloth")):  # axolotl's
        config.warn(keys[0], "checkpoints are taken to stay on the GPU, so the estimate errs high")
        reading.set(gradient_checkpointing=True)
    else:
        reading.set(gradient_checkpointing=config.flag(*keys))
    options = config.section(*(f"{key}_kwargs" for key in keys))
    reading.set(reentrant_checkpointing=options.flag("use_reentrant") or None)


def _read_kernels(config: Section, reading: Reading) -> None:
    attention = config.text("attn_implementation")
    if attention and attention not in _ATTENTION:
        config.warn("attn_implementation", f"{attention[:60]} is sized as FlashAttention")
    reading.set(attention=attention and _ATTENTION.get(attention, "flash"))
    if config.flag("use_liger_kernel"):
        reading.set(chunked_loss=config.section("liger_kernel_config").flag("fused_linear_cross_entropy") is not False)
        config.warn("use_liger_kernel", "of Liger's kernels only the fused loss is, so the estimate errs high")


def _read_optimizer(config: Section, reading: Reading) -> None:
    name = (config.text("optim", "optimizer") or "").lower()
    if name in _OPTIMIZERS:
        reading.set(optimizer=_OPTIMIZERS[name][0], optimizer_impl=_OPTIMIZERS[name][1])
    elif name:
        nearest = "adamw_8bit" if re.search("[48]bit|fp8", name) else "adamw"
        reading.set(optimizer=nearest)
        config.warn(f"optimizer {name[:40]}", f"it is sized as {nearest}, whose state may be larger or smaller")


def _read_fsdp(config: Section, reading: Reading) -> None:
    options = [word.lower() for word in config.words("fsdp")] if config.is_on("fsdp") else []
    if not options and not config.is_on("fsdp_config"):
        return
    # Only FSDP1 takes a list of options.
    reading.settings.setdefault("fsdp", 2 if options in ([], ["true"]) else 1)
    for option in options:
        if option in _FSDP_OPTIONS:
            reading.set(fsdp_sharding=_FSDP_OPTIONS[option])
        elif option == "offload":
            reading.set(offload="all")
        elif option not in ("auto_wrap", "true"):
            config.warn("fsdp", f"{option[:40]} is sized as full_shard, so the estimate may err low")
    if isinstance(config.raw("fsdp_config"), str) and (path := config.text("fsdp_config")):
        if not reading.follow("fsdp", path):
            config.warn("fsdp_config", f"{path} is out of reach; give that file with another --config")
    else:
        reading.include("fsdp", config.section("fsdp_config"))


def _read_deepspeed(config: Section, reading: Reading) -> None:
    if not config.is_on("deepspeed"):
        return
    if isinstance(config.raw("deepspeed"), dict):
        reading.include("deepspeed", config.section("deepspeed"))
        return
    path = config.text("deepspeed") or ""
    if not reading.follow("deepspeed", path):
        # The files that frameworks ship are named for their stage.
        named = re.findall(r"(?<![a-z])(?:z|zero|stage)[_-]?([0-3])(?!\d)", path.lower())
        reading.set(zero_stage=int(named[-1]) if named else 0)
        reading.rules.append(partial(_without_deepspeed_file, config, path))


def _without_deepspeed_file(config: Section, path: str, job: Mapping[str, Any]) -> dict[str, Any]:
    if "zero_stage" in job:
        guess = f"ZeRO stage {job['zero_stage']} has DeepSpeed's defaults"
        config.warn("deepspeed", f"{path} is out of reach, so {guess} unless another --config gives that file")
    return {}


@hookimpl
def llmmem_register(registry: Registry) -> None:
    registry.config_readers.append(TrainerReader())
