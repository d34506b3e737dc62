"""What the loop itself can give up: the optimizer's temporaries, the logits, the batch and the activations."""

from collections.abc import Iterator

from llmmem import EmptyModel, Estimate, Remedy

_MOST_BATCHES = 12
_BYTES_A_LOGIT = 16  # at most: the logits, their fp32 copy, the log-softmax and its gradient
_FUSED = "optim: adamw_torch_fused"

_CHECKPOINTING = Remedy(
    "gradient checkpointing",
    {"gradient_checkpointing": True},
    "time",
    "Each block's forward pass runs twice, which adds about a third to the arithmetic.",
    price=3,
    lines={
        "trainer": "TrainingArguments(gradient_checkpointing=True)",
        "torch": "x = torch.utils.checkpoint.checkpoint(block, x, use_reentrant=False)  # for each block",
        "megatron": "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1",
        "nanotron": "parallelism:\n  recompute_layer: true",
        "axolotl": "gradient_checkpointing: true",
        "llamafactory": "disable_gradient_checkpointing: false",
        "torchtune": "enable_activation_checkpointing: true",
    },
    leaves={"activations": 0},
)
_EIGHT_BIT = Remedy(
    "8-bit AdamW",
    {"optimizer": "adamw_8bit"},
    "result",
    "Adam's moments are rounded to 8 bits, so the updates differ a little. It needs bitsandbytes.",
    lines={
        "trainer": 'TrainingArguments(optim="adamw_bnb_8bit")',
        "torch": "optimizer = bitsandbytes.optim.AdamW8bit(model.parameters())",
        "axolotl": "optimizer: adamw_bnb_8bit",
        "llamafactory": "optim: adamw_bnb_8bit",
        "torchtune": "optimizer:\n  _component_: bitsandbytes.optim.AdamW8bit",
    },
    leaves={"optimizer": 0.25, "temporary": 0},
    # Its kernels take plain tensors on the card, and DeepSpeed refuses an optimizer that it has not tested.
    excludes=("optimizer_impl", "fsdp", "zero_stage", "offload", "tp", "lora_rank", "qlora"),
)


def remedies(model: EmptyModel, estimate: Estimate) -> Iterator[Remedy]:
    settings = estimate.settings
    is_plain = settings["framework"] in ("trainer", "torch")
    if is_plain and settings["optimizer"] in ("adam", "adamw", "sgd"):
        yield _fused(settings["optimizer"])
    if is_plain and model.language_head and settings["sequence_length"] and settings["tp"] == 1:
        tokens = settings["micro_batch_size"] * settings["sequence_length"]
        yield _chunked_loss(tokens * model.dimensions.get("vocab_size", 0))
    yield from _smaller_batches(model, settings["micro_batch_size"], settings["gradient_accumulation_steps"])
    yield _CHECKPOINTING
    is_sharded = settings["fsdp"] or settings["zero_stage"] is not None or settings["tp"] > 1
    if is_plain and settings["optimizer"] in ("adam", "adamw") and not is_sharded:
        yield _EIGHT_BIT


def _fused(optimizer: str) -> Remedy:
    name = {"adam": "Adam", "adamw": "AdamW", "sgd": "SGD"}[optimizer]
    lines = {"*": f"optimizer = torch.optim.{name}(model.parameters(), fused=True)"}
    lines["torchtune"] = "optimizer:\n  fused: true"
    if optimizer == "adamw":
        lines |= {"trainer": 'TrainingArguments(optim="adamw_torch_fused")', "llamafactory": _FUSED}
        lines["axolotl"] = "optimizer: adamw_torch_fused"
    note = "One kernel does the update, with no temporaries."
    return Remedy("fused optimizer", {"optimizer_impl": "fused"}, "nothing", note, 0.2, lines, {"temporary": 0})


def _chunked_loss(logits: int) -> Remedy:
    return Remedy(
        "chunked loss",
        {"chunked_loss": True},
        "nothing",
        "The same loss, without all the logits at once. It needs a fused kernel, such as liger-kernel's.",
        lines={
            "trainer": "TrainingArguments(use_liger_kernel=True)",
            "torch": "loss = liger_kernel.transformers.LigerFusedLinearCrossEntropyLoss()(head.weight, hidden, labels)",
            "axolotl": "plugins:\n  - axolotl.integrations.liger.LigerPlugin\nliger_fused_linear_cross_entropy: true",
            "llamafactory": "enable_liger_kernel: true",
            "torchtune": "loss:\n  _component_: torchtune.modules.loss.LinearCrossEntropyLoss",
        },
        leaves={},
        frees=_BYTES_A_LOGIT * logits,
        excludes=("tp",),
    )


def _smaller_batches(model: EmptyModel, batch: int, steps: int) -> Iterator[Remedy]:
    """Only a divisor keeps the samples in a step as they were."""
    sizes = [size for size in range(batch // 2, 0, -1) if batch % size == 0]
    has_batch_norm = any(weight.name.endswith("running_mean") for weight in model.weights)
    note = "Each optimizer step takes as many samples as before."
    note += " Batch normalization sees fewer of them at once, so its statistics differ." if has_batch_norm else ""
    for size in sizes if len(sizes) <= _MOST_BATCHES else [*sizes[: _MOST_BATCHES - 1], 1]:
        count = steps * batch // size
        yield Remedy(
            "smaller batch, accumulated",
            {"micro_batch_size": size, "gradient_accumulation_steps": count},
            "result" if has_batch_norm else "nothing",
            note,
            price=(0.5 if has_batch_norm else 2) - size / batch,
            lines=_batch_lines(size),
            leaves={"activations": size / batch, "temporary": size / batch, "workspace": size / batch},
            restates=("micro_batch_size",),
        )


def _batch_lines(size: int) -> dict[str, str]:
    count = "$gradient_accumulation_steps"  # a parallel layout in the same option raises it further
    steps = f"gradient_accumulation_steps: {count}"
    return {
        "trainer": f"TrainingArguments(per_device_train_batch_size={size}, gradient_accumulation_steps={count})",
        "torch": f"DataLoader(batch_size={size})  # (loss / {count}).backward(), and step after {count} batches",
        "lightning": f"DataLoader(batch_size={size})\nTrainer(accumulate_grad_batches={count})",
        "megatron": f"--micro-batch-size {size}  # with the same --global-batch-size",
        "nanotron": f"tokens:\n  micro_batch_size: {size}\n  batch_accumulation_per_replica: {count}",
        "axolotl": f"micro_batch_size: {size}\n{steps}",
        "llamafactory": f"per_device_train_batch_size: {size}\n{steps}",
        "torchtune": f"batch_size: {size}\n{steps}",
    }
