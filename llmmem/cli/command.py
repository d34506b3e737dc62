"""What a command is."""

import argparse
import json
from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Command:
    name: str
    help: str
    run: Callable[[argparse.Namespace], int]
    """Prints the result, and returns the exit status."""
    add_arguments: Callable[[argparse.ArgumentParser], None] = lambda parser: None


def print_json(document: object) -> None:
    print(json.dumps(document, indent=2))
