"""Callbacks for training frameworks: `llmmem_hooks.trainer` and `llmmem_hooks.lightning`. Each imports its own."""
