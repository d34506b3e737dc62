"""Labels for a transformers model, by the task that its class is named for."""

from typing import Any

import torch

from llmmem_loaders.transformers.inputs import InputMaker

TRANSCRIPT_LENGTH = 100
_ONE_LABEL = (
    "SequenceClassification",
    "ImageClassification",
    "AudioClassification",
    "VideoClassification",
    "MultipleChoice",
    "NextSentencePrediction",
    "XVector",
)


def make_labels(maker: InputMaker, inputs: dict[str, Any], device: str) -> dict[str, Any]:
    """Return nothing for a task with no rule here: the loss is then taken on the model's outputs."""
    task = type(maker.module).__name__
    batch = maker.work.micro_batch_size
    tokens = inputs.get("decoder_input_ids", inputs.get("input_ids"))

    def zeros(*shape: int) -> torch.Tensor:
        return torch.zeros(batch, *shape, dtype=torch.long, device=device)

    if "start_positions" in maker.accepts:
        return {"start_positions": zeros(), "end_positions": zeros()}
    if "return_loss" in maker.accepts and "pixel_values" in inputs:
        return {"return_loss": True}
    if "labels" not in maker.accepts or maker.codebooks > 1:
        return {}
    if task.endswith(_ONE_LABEL) and "logits_to_keep" in maker.accepts:
        return {}  # a language model that answers in tokens, whose labels would go to the model inside
    if task.endswith(_ONE_LABEL):
        return {"labels": zeros()}
    if task.endswith("ForCTC"):
        labels = {"labels": zeros(TRANSCRIPT_LENGTH) + 5}
        if hasattr(maker.module, "_get_feat_extract_output_lengths"):
            return labels
        audio = next(iter(inputs.values()))  # the others learn each clip's length from a mask
        mask = "padding_mask" if "padding_mask" in maker.accepts else "attention_mask"
        return labels | {mask: zeros(audio.shape[-1] if audio.shape[1] == 1 else audio.shape[1]) + 1}
    if task.endswith("ForSemanticSegmentation"):
        return {"labels": zeros(*inputs["pixel_values"].shape[-2:])}
    if tokens is None or task.endswith("ForObjectDetection"):
        return {}
    extra: dict[str, Any] = {
        name: zeros() for name in ("next_sentence_label", "sentence_order_label") if name in maker.accepts
    }
    return {"labels": torch.zeros_like(tokens) if task.endswith("TokenClassification") else tokens.clone(), **extra}
