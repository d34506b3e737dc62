"""LLaMA-Factory's YAML (LLaMA-Factory 0.9.6: `hparams/`, `model/adapter.py`, `model/model_utils/`)."""

from collections.abc import Mapping
from typing import Any

from llmmem import ConfigReader, Reading, Registry, Section, hookimpl

_MARKS = ("finetuning_type", "cutoff_len", "lora_target", "template", "stage")
_ATTENTION = {"disabled": "eager", "sdpa": "sdpa", "fa2": "flash", "fa3": "flash"}
_HARMLESS = """template dataset eval_dataset dataset_dir media_dir train_on_prompt mask_history streaming buffer_size
    mix_strategy interleave_probs overwrite_cache preprocessing_* max_samples ignore_pad_token_for_loss val_size
    eval_on_each_dataset packing tool_format default_system enable_thinking preserve_thinking tokenized_path
    data_shared_file_system disable_shuffling early_stopping_steps plot_loss include_effective_tokens_per_second
    cache_dir use_fast_tokenizer split_special_tokens low_cpu_mem_usage rope_scaling train_from_scratch *_hub_token
    print_param_status offload_folder lora_alpha loraplus_* use_rslora pissa_* create_new_adapter use_swanlab swanlab_*
    pref_* dpo_label_smoothing kto_*_weight simpo_gamma ld_alpha ppo_* export_* ray_init_kwargs ray_run_name master_*
    profiler_* enable_torch_profiler moe_aux_loss_coef galore_* apollo_* badam_* do_sample temperature top_p top_k"""
_UNMODELLED = {
    "use_galore use_apollo use_badam use_adam_mini": "it shrinks the optimizer's state, so the estimate errs high",
    "use_unsloth use_unsloth_gc use_v1_kernels use_kt": "it keeps less on the GPU, so the estimate errs high",
    "use_dora": "DoRA is sized as LoRA, so the estimate errs low",
    "additional_target": "these train in full as well, so the estimate errs low",
    "ref_model* reward_model*": "a second model is not counted, so the estimate errs low",
    "upcast_layernorm upcast_lmhead_output": "fp32 copies are not counted, so the estimate errs low",
    "resize_vocab add_tokens add_special_tokens": "the vocabulary is taken as it is; see --set vocab_size",
    "freeze_* use_llama_pro": "nothing is frozen, so the estimate errs high; see --freeze",
    "image_* video_* audio_*": "the model's own input size is used; see --image_size",
    "shift_attn mixture_of_depths use_*_loss": "it changes the activations",
    "use_mca use_megatron_bridge use_hyper_parallel": "Trainer's loop is used; see --framework",
    "infer_backend infer_dtype vllm_* sglang_*": "see --engine and --precision of llmmem infer",
    "use_reentrant_gc": "checkpointing is taken to be non-reentrant, which frees a little sooner",
}


class LlamaFactoryReader(ConfigReader):
    name = "llamafactory"
    order = 40

    def claims(self, document: Mapping[str, Any]) -> bool:
        marks = sum(key in document for key in _MARKS)
        return marks > 1 or (marks == 1 and "model_name_or_path" in document)

    def read(self, config: Section, reading: Reading) -> None:
        reading.defaults |= {"sequence_length": 2048, "gradient_checkpointing": True, "no_kbit_upcast": True}
        reading.set(
            sequence_length=config.count("cutoff_len"),
            attention=config.choice(_ATTENTION, "flash_attn"),
            num_gpus=config.count("ray_num_workers"),
        )
        _read_dtype(config, reading)
        is_lora = _read_method(config, reading)
        _read_quantization(config, reading, is_lora)
        _read_stage(config, reading, is_lora)
        if config.flag("neat_packing"):
            # FlashAttention is told where each sample ends; the other kernels need a mask.
            reading.rules.append(lambda job: {} if job.get("attention") == "flash" else {"padded": True})
        reading.include("trainer", config)
        if config.flag("use_muon"):
            reading.set(optimizer="muon")
            reading.settings.pop("optimizer_impl", None)
        if not config.flag("disable_gradient_checkpointing"):  # Trainer's own switch cannot turn it off
            reading.settings.pop("gradient_checkpointing", None)
        else:
            reading.settings.setdefault("gradient_checkpointing", False)
        config.unmodelled(_UNMODELLED)
        config.harmless(_HARMLESS)


def _read_dtype(config: Section, reading: Reading) -> None:
    if config.flag("pure_bf16"):
        reading.set(precision="bf16")
    elif reading.job == "train":
        reading.rules.append(_upcast_what_trains)


def _upcast_what_trains(job: Mapping[str, Any]) -> dict[str, Any]:
    """The model is loaded in its own dtype, and then whatever trains is cast to fp32."""
    is_settled = "precision" in job or job.get("lora_rank") or job.get("qlora")
    return {} if is_settled else {"precision": "fp32"}


def _read_method(config: Section, reading: Reading) -> bool:
    """Return whether it is LoRA."""
    method = config.choice({name: name for name in ("lora", "oft", "freeze", "full")}, "finetuning_type") or "lora"
    if method in ("oft", "freeze"):
        sized_as = "LoRA" if method == "oft" else "full training, so the estimate errs high; see --freeze"
        config.warn("finetuning_type", f"{method} is sized as {sized_as}")
    if method in ("full", "freeze"):
        config.harmless("lora_rank lora_target lora_dropout adapter_name_or_path")
        return False
    reading.defaults["lora_rank"] = 8
    targets = ["all-linear" if name == "all" else name for name in config.words("lora_target")]
    reading.set(
        lora_rank=config.count("lora_rank"), lora_dropout=config.number("lora_dropout"), lora_targets=targets or None
    )
    # Earlier adapters are merged into the weights, and the last goes on training.
    folders = config.words("adapter_name_or_path")
    resumes = folders and not config.flag("create_new_adapter")
    if resumes and not reading.follow("peft", f"{folders[-1]}/adapter_config.json"):
        config.warn("adapter_name_or_path", f"{folders[-1]} is out of reach, so this file's rank and targets are used")
    return True


def _read_quantization(config: Section, reading: Reading, is_lora: bool) -> None:
    bits = config.count("quantization_bit")
    kind = config.choice({"nf4": "nf4", "fp4": "fp4"}, "quantization_type") or "nf4"
    double_quant = config.flag("double_quantization") is not False
    method = (config.text("quantization_method") or "bnb").lower()
    if not bits:
        return
    if method not in ("bnb", "bitsandbytes") or bits not in (4, 8):
        config.warn("quantization_method", f"{bits}-bit {method[:40]} is sized as bitsandbytes' nearest format")
    if bits > 4:
        reading.set(quantization="int8")
    elif is_lora and kind == "nf4" and double_quant and reading.job == "train":
        reading.set(qlora=True)
    else:
        reading.set(quantization=kind, double_quant=double_quant)


def _read_stage(config: Section, reading: Reading, is_lora: bool) -> None:
    stage = (config.text("stage") or "sft").lower()
    if stage not in ("sft", "pt"):
        has_reference = stage in ("dpo", "kto", "ppo") and config.text("pref_loss") not in ("orpo", "simpo")
        reference = " and a reference pass" if is_lora else " and a second model as the reference"
        extra = f"two sequences for each sample{reference if has_reference else ''}"
        config.warn(f"stage {stage[:40]}", f"it is sized as plain fine-tuning, without {extra}: the estimate errs low")
    if config.flag("enable_liger_kernel"):
        reading.set(chunked_loss=stage in ("sft", "pt"))  # the other stages need the logits
        config.warn("enable_liger_kernel", "of Liger's kernels only the fused loss is, so the estimate errs high")


@hookimpl
def llmmem_register(registry: Registry) -> None:
    registry.config_readers.append(LlamaFactoryReader())
