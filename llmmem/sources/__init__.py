"""Where a model's files are: a folder, a file, standard input or the Hub."""

from llmmem.sources.base import Source
from llmmem.sources.journal import open_source

__all__ = ["Source", "open_source"]
