"""What the names of checkpoint files say."""

import re
from collections.abc import Callable, Sequence

from llmmem import InputError, Source

Assume = Callable[[str], None]

_SHARD = re.compile(r"-(\d{1,6})-of-(\d{1,6})(?=\.[^/]+$)")
MAX_SHARDS = 10_000


def is_index(name: str) -> bool:
    return ".safetensors.index." in name.lower() and name.lower().endswith(".json")


def is_safetensors(name: str) -> bool:
    return name.lower().endswith(".safetensors") or is_index(name)


def is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def without_shard(name: str) -> str:
    return _SHARD.sub("", name)


def first_of_each_set(names: Sequence[str]) -> list[str]:
    """Let one file stand for each sharded set."""
    sets: dict[str, str] = {}
    for name in sorted(names):
        sets.setdefault(_SHARD.sub(r"-of-\2", name), name)
    return list(sets.values())


def shards_of(name: str, present: Sequence[str] = ()) -> list[str]:
    """Return every file of the set that `name` belongs to, whether or not it is there."""
    match = _SHARD.search(name)
    if not match or not 0 < int(match[2]) <= MAX_SHARDS:
        return [name]

    def shard(number: int) -> str:
        return f"{name[: match.start(1)]}{number:0{len(match[1])}}{name[match.end(1) :]}"

    # Some sets count from zero, and of those some end at the total and some before it.
    first, last = 0 if shard(0) in (name, *present) else 1, int(match[2])
    if first == 0 and shard(last) not in present:
        last -= 1
    return [shard(number) for number in range(first, last + 1)]


def listed(names: Sequence[str], most: int = 4) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def which_file(source: Source, names: Sequence[str]) -> InputError:
    return InputError(
        f"{source.text} holds several checkpoints: {listed(names, 40)}. Name one, such as {source.describe(names[0])}."
    )
