"""Checking a job from inside the script that runs it.

`check` describes the script's objects as a `Script`, `sending` pickles them with no weights, and `worker` estimates
the `Clone` in another process, since a trace patches torch for the whole of its own.
"""
