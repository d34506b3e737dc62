"""Choosing the GGUF files that hold one type of the model, and its projector."""

import posixpath
import re

from llmmem import Source
from llmmem_loaders.checkpoint.names import (
    Assume,
    first_of_each_set,
    is_gguf,
    listed,
    shards_of,
    which_file,
    without_shard,
)

_TYPE = re.compile(r"(?<![a-z0-9])(?:ud-)?(?:[it]?q\d\w*|b?fp?(?:16|32)|(?:mx|nv)fp4\w*)(?![a-z0-9])")


def choose(source: Source, names: list[str], assume: Assume) -> list[str]:
    """Return the parts of the model, in order."""
    if source.file:
        return shards_of(source.file)
    files = first_of_each_set([name for name in names if is_gguf(name)])
    models = [name for name in files if _is_model(name)] or files
    if len(models) > 1:
        raise which_file(source, models)
    assume(f"Counted the one GGUF model there, {without_shard(models[0])}.")
    return shards_of(models[0])


def choose_projector(source: Source, model: str, assume: Assume) -> list[str]:
    """Return the parts of the vision or audio projector that is loaded beside the model, if there is one."""
    if _is_projector(model):
        return []
    nearby = ("", posixpath.dirname(model))
    files = first_of_each_set([name for name in source.files() if is_gguf(name) and "/." not in f"/{name}"])
    files = [name for name in files if not source.is_local or posixpath.dirname(name) in nearby]
    found = [name for name in files if _is_projector(name)]
    # A repository holds one model, but a local folder may hold many: there, the names have to agree.
    is_alone = {_family(name) for name in files if _is_model(name)} == {_family(model)}
    families = (_family(model), "", "model") if is_alone else (_family(model),)
    mine = [name for name in found if _family(name) in families] or (found if not source.is_local else [])
    if not mine:
        if found:
            assume(f"Not counted: {listed(found)}, which by name may be another model's projector.")
        return []
    best = min(mine, key=lambda name: (not re.search(r"(?<!b)fp?16", name.lower()), "bf16" not in name.lower(), name))
    assume(f"The projector {best} is counted beside the model, under mmproj. Text-only use does not load it.")
    return shards_of(best)


def _is_projector(name: str) -> bool:
    return "mmproj" in posixpath.basename(name).lower()


def _is_model(name: str) -> bool:
    base = posixpath.basename(name).lower()
    is_calibration_data = "imatrix" in base and not _TYPE.search(base)
    return not _is_projector(name) and not is_calibration_data


def _family(name: str) -> str:
    """Reduce a file's name to the model's, without type, part number or punctuation."""
    base = without_shard(posixpath.basename(name)).lower().removesuffix(".gguf")
    return re.sub(r"mmproj|[\W_]", "", _TYPE.sub("", base))
