"""Safetensors and GGUF checkpoints, read from their headers alone. Nothing here imports torch."""

from llmmem import Registry, hookimpl
from llmmem_loaders.checkpoint.loader import CheckpointLoader


@hookimpl
def llmmem_register(registry: Registry) -> None:
    registry.loaders.append(CheckpointLoader())
