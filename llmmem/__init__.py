"""How much GPU memory a model needs, and whether a job fits.

The names in `__init__.pyi` are the whole public interface. Each is imported when it is first used.
"""

import time

import lazy_loader

_IMPORTED_AT = time.time_ns()

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
