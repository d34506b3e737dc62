"""Finding plugins through their entry points, and calling their hooks."""

import copy
import logging
from dataclasses import dataclass, fields
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from typing import Any

import pluggy

from llmmem import hookspecs
from llmmem.errors import one_line
from llmmem.registry import Registry
from llmmem.settings import Settings, spellings

logger = logging.getLogger("llmmem")


@dataclass(frozen=True)
class PluginInfo:
    name: str
    distribution: str
    version: str
    hooks: list[str]
    error: str | None


class Plugins:
    def __init__(self, found: list[EntryPoint]) -> None:
        self.manager = pluggy.PluginManager("llmmem")
        self.manager.add_hookspecs(hookspecs)
        self.hook = self.manager.hook
        self.registry = Registry()
        # pluggy calls the latest registration first.
        self.installed = [self._load(entry) for entry in sorted(found, key=lambda entry: entry.name, reverse=True)]
        self.installed.reverse()
        self.registry.loaders.sort(key=lambda loader: (loader.order, loader.name))

    def settings(self, command: str, values: dict[str, Any]) -> Settings:
        return Settings(command, self.registry.settings_for(command), values)

    def _load(self, entry: EntryPoint) -> PluginInfo:
        distribution, version = (entry.dist.name, entry.dist.version) if entry.dist else ("", "")
        try:
            hooks = self._register(entry.load(), entry.name)
        except (Exception, SystemExit) as error:
            logger.warning("Plugin %s (from %s) was left out: %s.", entry.name, distribution, one_line(error))
            return PluginInfo(entry.name, distribution, version, [], one_line(error))
        return PluginInfo(entry.name, distribution, version, hooks, None)

    def _register(self, plugin: object, name: str) -> list[str]:
        """Register a plugin whole or not at all, and return the names of its hooks."""
        if self.manager.has_plugin(name) or self.manager.is_registered(plugin):
            raise ValueError("another plugin has the same name or module")
        trial = Registry(**{item.name: copy.copy(getattr(self.registry, item.name)) for item in fields(Registry)})
        others = self.manager.get_plugins()
        try:
            self.manager.register(plugin, name)
            self.manager.check_pending()
            self.manager.subset_hook_caller("llmmem_register", others)(registry=trial)
            _check_settings_differ(trial)
        except BaseException:
            self.manager.unregister(plugin, name)
            raise
        self.registry = trial
        return sorted({caller.name for caller in self.manager.get_hookcallers(plugin) or []})


def _check_settings_differ(registry: Registry) -> None:
    seen = set()
    for group in registry.settings:
        keys = [key for name, field in group.model_fields.items() for key in spellings(name, field)]
        for command, key in ((command, key) for command in group.commands for key in keys):
            if (command, key) in seen:
                raise ValueError(f"the setting {key} is declared twice")
            seen.add((command, key))


@cache
def plugins() -> Plugins:
    return Plugins(list(entry_points(group="llmmem")))


def registered() -> Registry:
    """Return what all the plugins have registered."""
    return plugins().registry
