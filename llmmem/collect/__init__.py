"""Saving a model's real weights and activations as `.npy` files. Importing this imports no torch or numpy."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from llmmem.collect.settings import ActivationSettings, CollectSettings, Request, WeightSettings

__all__ = ["collect_activations", "collect_weights"]


def collect_weights(model: str | os.PathLike[str], tensors: str | Sequence[str], **settings: Any) -> list[Path]:
    """Write one `.npy` for each tensor that these names or glob patterns match, and return the paths.

    `settings` are the command's flags, such as `output_directory="results"`. Bad input raises `InputError`.
    """
    from llmmem.collect.weights import save_weights

    return save_weights(Request.of(model, [WeightSettings, CollectSettings], settings | {"tensors": tensors})).paths


def collect_activations(
    model: str | os.PathLike[str], dataset: str | os.PathLike[str], layers: str | Sequence[str], **settings: Any
) -> list[Path]:
    """Run the dataset through the model and write these layers' outputs. Return their paths, then any mask's.

    `settings` are the command's flags, such as `pool="mean"`. Bad input raises `InputError`.
    """
    from llmmem.collect.activations import save_activations

    values = settings | {"dataset": dataset, "layers": layers}
    return save_activations(Request.of(model, [ActivationSettings, CollectSettings], values)).paths
