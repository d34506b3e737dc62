"""Builds a transformer that does not exist yet from its dimensions, or changes those of a named model."""

from typing import Any

from llmmem import EmptyModel, InputError, Loader, Registry, Settings, Source, hookimpl
from llmmem_loaders.shape.handover import model_for
from llmmem_loaders.shape.overrides import config_changes
from llmmem_loaders.shape.settings import ShapeSettings


class ShapeLoader(Loader):
    name = "shape"
    cacheable = True

    def claims(self, source: Source) -> bool:
        return False

    def load(self, source: Source, settings: Settings) -> EmptyModel:
        raise InputError(f"A shape takes the place of a model. Leave out {source.text}.")

    def from_settings(self, settings: Settings) -> EmptyModel | None:
        return model_for(settings) if settings[ShapeSettings].model_fields_set else None

    def overrides(self, model: EmptyModel) -> dict[str, Any]:
        return config_changes(model) if model.settings[ShapeSettings].model_fields_set else {}


@hookimpl
def llmmem_register(registry: Registry) -> None:
    registry.loaders.append(ShapeLoader())
    registry.settings.append(ShapeSettings)
