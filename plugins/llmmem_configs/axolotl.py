"""axolotl's YAML (axolotl 0.18.0: `utils/schemas/`, `utils/config/__init__.py`, `loaders/model.py`)."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from llmmem import CardSettings, ConfigReader, Hardware, Reading, Registry, Section, hookimpl

_ATTENTION_SWITCHES = {"flash_attention": "flash", "sdp_attention": "sdpa", "eager_attention": "eager"}
_FUSED_LOSSES = ("liger_fused_linear_cross_entropy", "cut_cross_entropy", "chunked_cross_entropy")
_HARMLESS = """model_type type_of_model tokenizer_* processor_type is_*_derived_model strict datasets test_datasets
    dataset_* pretraining_dataset pretrain_multipack_* streaming* shuffle_* skip_prepare_dataset val_set_size
    num_dataset_shards_to_save push_dataset_to_hub hf_use_auth_token chat_template* eot_tokens default_system_message
    special_tokens train_on_inputs num_epochs evals_per_epoch saves_per_epoch eval_sample_packing eval_table_size
    eval_max_new_tokens sample_packing_* pad_to_sequence_len pad_to_multiple_of min_sample_len excess_length_strategy
    curriculum_sampling multipack_real_batches batch_flattening wandb_* use_wandb mlflow_* use_mlflow hf_mlflow_*
    comet_* use_comet use_tensorboard use_trackio use_otel_metrics otel_* gradio_* loss_watchdog_* early_stopping_*
    auto_resume_from_checkpoints dynamic_checkpoint cosine_* lr_* embedding_lr* loraplus_* lora_alpha* peft_use_rslora
    lora_fan_in_fan_out peft_init_lora_weights peft_layers_pattern lora_on_cpu merge_* low_cpu_mem_usage ddp
    qlora_sharded_model_loading fsdp_final_state_dict_type include_tkps profiler_steps* gc_collect_steps rl_beta
    chunked_cross_entropy_num_chunks experimental_skip_move_to_device reinit_weights fix_untrained_tokens
    use_swanlab swanlab_*"""
_UNMODELLED = {
    "rl trl dpo_* reward_model process_reward_model kd_trainer": (
        "preference and reinforcement training run pairs of samples and often a second model, so the estimate errs low"
    ),
    "liger_* lora_*_kernel flash_attn_* fused_attn_kernel unsloth_* use_kernels tiled_mlp*": (
        "these kernels keep fewer activations, so the estimate errs high"
    ),
    "xformers_attention flex_attention sage_attention s2_attention": "the model's own attention is used",
    "activation_offloading layer_offloading": "all is taken to stay on the GPU, so the estimate errs high",
    "selective_checkpointing": "whole blocks are taken to be recomputed, so the estimate errs low",
    "unfrozen_parameters freeze_mm_modules lisa_* spectrum_*": "nothing is frozen, so it errs high; see --freeze",
    "peft_layers_to_transform": "every layer gets adapters, so the estimate errs high",
    "lora_modules_to_save peft_trainable_token_indices": "these train in full as well, so the estimate errs low",
    "peft_use_dora": "DoRA is sized as LoRA, so the estimate errs low",
    "lora_target_parameters lora_rank_pattern peft_layer_replication relora* peft": "it changes the adapters",
    "tokens resize_token_embeddings_to_32x": "the vocabulary is taken as it is; see --set vocab_size",
    "overrides_of_model_config model_config base_model_config": "the model's own config is used; see --set",
    "qat quantize_moe_experts model_quantization_config*": "it changes how the weights are held",
    "gpu_memory_limit max_memory device_map": "each GPU is taken to hold its whole share",
}


class AxolotlReader(ConfigReader):
    name = "axolotl"
    order = 30

    def claims(self, document: Mapping[str, Any]) -> bool:
        return "base_model" in document or "sequence_len" in document

    def read(self, config: Section, reading: Reading) -> None:
        reading.model = config.text("base_model")
        reading.defaults |= {"sequence_length": 512, "micro_batch_size": 1}
        micro, per_step = config.count("micro_batch_size"), config.count("batch_size")
        reading.set(
            sequence_length=config.count("sequence_len"),
            micro_batch_size=micro,
            gradient_accumulation_steps=per_step and max(1, per_step // (micro or 1)),
        )
        _read_kernels(config, reading)
        _read_dtype(config, reading)
        _read_parallelism(config, reading)
        _read_quantization(config, reading)
        _read_adapter(config, reading)
        reading.include("trainer", config)
        config.unmodelled(_UNMODELLED)
        config.harmless(_HARMLESS)


def _read_dtype(config: Section, reading: Reading) -> None:
    pure = [short for short, key in (("bf16", "bfloat16"), ("fp16", "float16")) if config.flag(key)]
    reading.set(precision=pure[0] if pure else None)
    config.harmless("float32")  # it is what is left when the rest are off
    reading.rules.append(partial(_load_in_compute_dtype, config.flag("bf16") is None))


def _load_in_compute_dtype(bf16_is_auto: bool, job: Mapping[str, Any]) -> dict[str, Any]:
    mixed = job.get("mixed_precision") or (_best_half(job.get("gpu")) if bf16_is_auto else "no")
    if job.get("zero_stage") is not None and "precision" in job:
        return {}
    unmixed = "fp16" if job.get("quantization") == "int8" else "fp32"
    return {"mixed_precision": mixed, "precision": job.get("precision", unmixed if mixed == "no" else mixed)}


def _best_half(gpu: str | None) -> str:
    hardware = Hardware.from_settings(CardSettings.model_validate({"gpu": gpu}))
    return "fp16" if hardware.gpu and hardware.capability < (8, 0) else "bf16"


def _read_kernels(config: Section, reading: Reading) -> None:
    switched_on = [name for key, name in _ATTENTION_SWITCHES.items() if config.flag(key)]
    reading.set(attention=switched_on[0] if switched_on else None)
    plugins = [name.rpartition(".")[2] for name in config.words("plugins")]
    losses = {key: config.flag(key) for key in _FUSED_LOSSES}
    if any(losses.values()) or ("CutCrossEntropyPlugin" in plugins and losses["cut_cross_entropy"] is None):
        reading.set(chunked_loss=True)
    if others := [name for name in plugins if name not in ("LigerPlugin", "CutCrossEntropyPlugin")]:
        config.warn("plugins", f"{', '.join(others)} may change memory")
    if config.flag("sample_packing"):
        # FlashAttention is told where each sample ends; the other kernels need a mask.
        reading.rules.append(lambda job: {} if job.get("attention") == "flash" else {"padded": True})


def _read_parallelism(config: Section, reading: Reading) -> None:
    reading.set(
        tp=config.count("tensor_parallel_size"), cp=config.count("context_parallel_size", "sequence_parallel_degree")
    )
    version = config.count("fsdp_version")
    if config.is_on("fsdp") or config.is_on("fsdp_config"):
        reading.set(fsdp=version or 1)
    shards, replicas = config.count("dp_shard_size"), config.count("dp_replicate_size")
    if shards or replicas:
        reading.set(dp=(shards or 1) * (replicas or 1))
    if (shards or 1) > 1 and (replicas or 1) > 1:
        reading.rules.append(lambda job: {"fsdp_sharding": "hybrid"})
        config.warn("dp_shard_size", "hybrid sharding is taken to span one machine's GPUs; see --gpus_per_node")


def _read_quantization(config: Section, reading: Reading) -> None:
    reading.defaults["no_kbit_upcast"] = True  # axolotl casts norms and embeddings back after peft has widened them
    options = config.section("bnb_config_kwargs")
    kind = options.choice({"nf4": "nf4", "fp4": "fp4"}, "bnb_4bit_quant_type") or "nf4"
    double_quant = options.flag("bnb_4bit_use_double_quant") is not False
    options.harmless("bnb_4bit_quant_storage llm_int8_threshold")
    config.harmless("gptq")  # the model's own config says so
    adapter = (config.text("adapter") or "").lower()
    in_4bit, in_8bit = config.flag("load_in_4bit"), config.flag("load_in_8bit")
    if in_4bit and adapter == "qlora":
        is_qlora = kind == "nf4" and double_quant and reading.job == "train"
        reading.set(**{"qlora": True} if is_qlora else {"quantization": kind, "double_quant": double_quant})
    elif in_8bit and adapter == "lora":
        reading.set(quantization="int8")
    elif in_4bit or in_8bit:
        config.warn("load_in_4bit" if in_4bit else "load_in_8bit", "axolotl pairs 4 bits with qlora and 8 with lora")


def _read_adapter(config: Section, reading: Reading) -> None:
    adapter = (config.text("adapter") or "").lower()
    if adapter not in ("lora", "qlora"):
        if adapter:
            config.warn("adapter", f"{adapter[:40]} is sized as full training, so the estimate errs high")
        config.harmless("lora_r lora_dropout lora_target_modules lora_target_linear lora_model_dir")
        return
    reading.defaults["lora_rank"] = 8  # peft's
    reading.set(lora_rank=config.count("lora_r"), lora_dropout=config.number("lora_dropout"))
    targets = config.words("lora_target_modules")
    if config.flag("lora_target_linear"):
        reading.set(lora_targets=["all-linear"])
        if any("embed" in name or "head" in name for name in targets):
            config.warn("lora_target_modules", "embeddings and the head get no adapters beside lora_target_linear")
    elif targets and all(name.replace(".", "_").replace("-", "_").isidentifier() for name in targets):
        reading.set(lora_targets=targets)
    else:
        config.warn("lora_target_modules", "with no plain list every linear layer is adapted, which errs high")
    if config.flag("peft_autocast_adapter_dtype") is False:
        reading.rules.append(lambda job: {"lora_dtype": job.get("precision")})
    folder = config.text("lora_model_dir")
    if folder and not reading.follow("peft", f"{folder}/adapter_config.json"):
        config.warn("lora_model_dir", f"{folder} is out of reach, so this file's rank and targets are used")


@hookimpl
def llmmem_register(registry: Registry) -> None:
    registry.config_readers.append(AxolotlReader())
