"""What both formats' readers return, and the faults that they share."""

from dataclasses import dataclass
from typing import Any

from llmmem import InputError, Weight

MAX_HEADER_BYTES = 100_000_000  # safetensors 0.8, src/tensor.rs
MAX_DIMENSIONS = 64  # numpy's limit
_LONGEST_NAME = 1024
_MOST_LEVELS = 64


@dataclass
class Header:
    weights: list[Weight]
    metadata: dict[str, Any]


def reject_stand_in(start: bytes, label: str) -> None:
    """Name what a failed download commonly leaves in a checkpoint's place, given its first ten bytes."""
    if not start:
        raise InputError(f"{label} is empty. Download it again.")
    if start.startswith(b"version ht"):
        raise InputError(f"{label} is a Git LFS pointer, not the file itself. Run `git lfs pull`, or give the Hub id.")
    if start.lstrip().lower().startswith((b"<!doctype", b"<html")):
        raise InputError(f"{label} is a web page, not a checkpoint. Download the raw file, or give the Hub id.")


def fault_in_name(name: str) -> str | None:
    if len(name) > _LONGEST_NAME or name.count(".") >= _MOST_LEVELS:
        return f"the name of tensor {name[:60]}... is over {_LONGEST_NAME:,} characters or {_MOST_LEVELS} levels"
    return None


def truncated(label: str, size: int, needed: int) -> InputError:
    return InputError(f"{label} is truncated: it has {size:,} bytes and needs at least {needed:,}. Download it again.")


def malformed(label: str, kind: str, reason: str) -> InputError:
    return InputError(f"{label} is not a valid {kind} file: {reason}. Download or save it again.")
