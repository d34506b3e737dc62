"""Choosing the safetensors files that hold one copy of the model."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Sequence

from llmmem import InputError, Source
from llmmem_loaders.checkpoint.names import (
    MAX_SHARDS,
    Assume,
    first_of_each_set,
    is_gguf,
    is_index,
    is_safetensors,
    listed,
    shards_of,
    which_file,
    without_shard,
)

# The names that transformers, diffusers, Mistral's tools and peft save under, in the order preferred.
_USUAL_STEMS = ("model", "pytorch_model", "diffusion_pytorch_model", "consolidated", "adapter_model")
_VARIANT = re.compile(r"\.(?:fp\d+|bf16|ema|non_ema)(?=\.)")


def choose(source: Source, names: list[str], assume: Assume) -> dict[str, str]:
    """Return the files to read, each with the prefix for its tensors' names."""
    if source.file and is_index(source.file):
        return dict.fromkeys(_indexed(source, source.file), "")
    if source.file:
        if len(shards_of(source.file)) > 1:
            assume(f"{source.file} is one shard, and only it is counted. Name its folder for the whole model.")
        return {source.file: ""}
    folders: dict[str, list[str]] = defaultdict(list)
    for name in filter(is_safetensors, names):
        folders[posixpath.dirname(name)].append(name)
    if "model_index.json" in names and set(folders) != {""}:
        # A diffusers pipeline keeps a component in each folder; files beside those repeat them.
        parts = {folder: _one_copy(source, files) for folder, files in folders.items() if folder}
        chosen = {name: f"{folder}." for folder, files in parts.items() for name in files}
    elif "" in folders or len(folders) == 1:
        chosen = dict.fromkeys(_one_copy(source, folders.get("") or next(iter(folders.values()))), "")
    else:
        raise which_file(source, [name for files in folders.values() for name in _copies(files)])
    others = [name for name in names if name not in chosen and (is_gguf(name) or is_safetensors(name))]
    if others := first_of_each_set([name for name in others if not is_index(name)]):
        assume(f"Counted {listed(first_of_each_set(list(chosen)))}; not {listed(others)}. Name a file to count it.")
    return chosen


def _one_copy(source: Source, names: list[str]) -> list[str]:
    copies = _copies(names)
    best = copies[0]
    is_only_index = [name for name in copies if is_index(name)] == [best]
    if _stem(best) not in _USUAL_STEMS and not is_only_index and len(set(map(_stem, copies))) > 1:
        raise which_file(source, copies)
    if is_index(best):
        return _indexed(source, best)
    # Some indexes list `model.safetensors` itself, with a second file of extra tensors.
    index = f"{best}.index.json"
    return indexed if index in names and best in (indexed := _indexed(source, index)) else shards_of(best, names)


def _copies(names: Sequence[str]) -> list[str]:
    """Return one file for each candidate checkpoint, the best first."""
    return sorted(first_of_each_set(names), key=_preference)


def _preference(name: str) -> tuple[int, bool, int, str]:
    stem = _stem(name)
    is_shard = without_shard(name) != name
    # transformers takes a single file before an index. Under other names, single files may be the index's shards.
    layout = 1 if is_index(name) else 0 if stem in _USUAL_STEMS and not is_shard else 2
    rank = _USUAL_STEMS.index(stem) if stem in _USUAL_STEMS else len(_USUAL_STEMS)
    return rank, bool(_VARIANT.search(without_shard(name))), layout, name


def _stem(name: str) -> str:
    return _VARIANT.sub("", without_shard(posixpath.basename(name))).lower().partition(".safetensors")[0]


def _indexed(source: Source, index: str) -> list[str]:
    label = source.describe(index)
    document = source.read_json(index)
    if document is None:
        raise InputError(f"{label} was not found. Check the name, or give the model alone.")
    weight_map = document.get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map or not all(map(_is_file_name, weight_map.values())):
        raise InputError(f"{label} needs a weight_map from tensor names to files in its folder. Download it again.")
    if len(shards := set(weight_map.values())) > MAX_SHARDS:
        raise InputError(f"{label} lists {len(shards):,} files, over the limit of {MAX_SHARDS:,}. Check the file.")
    return [posixpath.join(posixpath.dirname(index), name) for name in sorted(shards)]


def _is_file_name(name: object) -> bool:
    return isinstance(name, str) and name.isprintable() and not {"", ".."} & set(name.replace("\\", "/").split("/"))
