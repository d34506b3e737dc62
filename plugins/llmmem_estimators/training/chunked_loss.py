"""The head and cross-entropy as one operator, a chunk of tokens at a time, in the manner of Liger's fused kernel."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from llmmem import EmptyModel, InputError


class _HeadAndLoss(torch.autograd.Function):
    """Forward works out both gradients, so backward needs no logits."""

    @staticmethod
    def forward(context: Any, hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
        vocabulary, width = weight.shape
        # Liger's rule: a chunk's logits are about as large as the hidden states.
        rows = 1 << (-(-len(hidden) // -(-vocabulary // width)) - 1).bit_length()
        hidden_gradient = torch.zeros_like(hidden)
        weight_gradient = torch.zeros_like(weight) if weight.requires_grad else None
        loss = hidden.new_zeros((), dtype=torch.float32)
        for start in range(0, len(hidden), rows):
            chunk, targets = hidden[start : start + rows], labels[start : start + rows, None]
            logits = chunk @ weight.t()
            gradient = logits.softmax(-1, dtype=torch.float32)
            loss -= gradient.gather(1, targets).log().sum() / len(hidden)
            gradient.scatter_add_(1, targets, gradient.new_full(targets.shape, -1)).div_(len(hidden))
            logits.copy_(gradient)
            del gradient
            hidden_gradient[start : start + rows] = logits @ weight
            if weight_gradient is not None:
                weight_gradient += (logits.t() @ chunk).float()
        context.save_for_backward(hidden_gradient, weight_gradient)
        return loss

    @staticmethod
    def backward(context: Any, *scale: Tensor) -> tuple[Tensor | None, ...]:
        return *(item if item is None else item.mul_(scale[0]) for item in context.saved_tensors), None


class ChunkedLoss:
    def __init__(self, model: EmptyModel) -> None:
        head = model.module.get_submodule(model.language_head) if model.language_head else None
        if not isinstance(head, nn.Linear):
            raise InputError(
                f"--chunked_loss needs a plain language-model head, and {model.name} has none. Leave it out."
            )
        model.assume("The loss is fused with the head, a chunk of tokens at a time, as Liger's kernel does it.")
        self._head = head
        self._hidden: Tensor | None = None

    @contextmanager
    def diverting(self) -> Iterator[None]:
        """Take the head's input, and leave it one token so that the rest of the forward pass still runs."""

        def divert(_: nn.Module, args: tuple[Tensor, ...]) -> Tensor:
            self._hidden = args[0]
            return args[0][..., :1, :].detach()

        with self._head.register_forward_pre_hook(divert):
            yield

    def loss(self) -> Tensor:
        assert self._hidden is not None, "the head did not run"
        hidden, self._hidden = self._hidden.flatten(0, -2), None
        labels = hidden.new_zeros(len(hidden), dtype=torch.long)
        return _HeadAndLoss.apply(hidden, self._head.weight, labels)  # type: ignore[no-any-return]
