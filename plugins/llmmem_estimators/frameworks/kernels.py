"""Making a transformers model keep what Megatron's and nanotron's own layers keep."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from llmmem import EmptyModel, StepSettings


class _ShardedCrossEntropy(torch.autograd.Function):
    """Both keep one fp32 softmax, and turn it into the gradient in place."""

    @staticmethod
    def forward(context: Any, logits: Tensor, copies: bool) -> Tensor:
        softmax = logits.float()
        if copies:  # nanotron subtracts the maximum out of place
            softmax = softmax - softmax.amax(-1, keepdim=True)
        context.save_for_backward(softmax)
        return softmax.sum()

    @staticmethod
    def backward(context: Any, *_: Tensor) -> tuple[Tensor, None]:
        return context.saved_tensors[0].detach(), None


def _rms_norm(layer: Any, source: Tensor) -> Tensor:
    return nn.functional.rms_norm(source, layer.weight.shape, layer.weight.to(source.dtype))


def fuse(model: EmptyModel, framework: str, selective: bool) -> None:
    for layer in model.module.modules():
        kind, children = type(layer).__name__, dict(layer.named_children())
        if kind.endswith("RMSNorm") and getattr(layer, "weight", None) is not None:
            layer.forward = partial(_rms_norm, layer)
        elif kind.endswith("GELUActivation"):
            layer.forward = nn.functional.gelu
        is_gated = "act_fn" in children and (hasattr(layer, "gate_proj") or hasattr(layer, "gate_up_proj"))
        if is_gated and framework == "megatron":
            layer.act_fn = nn.Identity()  # its fused SwiGLU keeps the gate's input, and not the activated gate
    if model.language_head:
        vars(model)["training_inputs"] = model.inputs
        vars(model)["loss"] = lambda outputs: _ShardedCrossEntropy.apply(outputs["logits"], framework == "nanotron")
    if selective or model.settings[StepSettings].attention is None:
        model.fused_attention = True
    model.assume(
        f"Norms, attention and the loss are {framework}'s fused kernels, over fp32 master weights and gradients."
    )
