"""A model's own `config.json`, which stands for MODEL."""

from collections.abc import Mapping
from typing import Any

from llmmem import ConfigReader, InputError, Reading, Registry, Section, hookimpl


class ModelConfigReader(ConfigReader):
    name = "model"
    order = 5  # a model's config may keep any key of the run that made it

    def claims(self, document: Mapping[str, Any]) -> bool:
        if "architectures" in document or "architecture" in document:
            return True
        return "model_type" in document and "base_model" not in document  # axolotl's files have both

    def read(self, config: Section, reading: Reading) -> None:
        if reading.path is None:
            raise InputError(f"{reading.file} is a model's config.json. Give it as the model.")
        reading.model = reading.path
        config.harmless("*")  # the loader reads them all


@hookimpl
def llmmem_register(registry: Registry) -> None:
    registry.config_readers.append(ModelConfigReader())
