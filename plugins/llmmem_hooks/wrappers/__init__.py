"""Reading what torch, accelerate, DeepSpeed and others have made of a live model, and undoing it in the clone.

A framework is looked at only if the script has imported it.
"""

import sys

from llmmem import Script, hookimpl


@hookimpl
def llmmem_script(script: Script) -> None:
    from llmmem_hooks.wrappers import accelerate, deepspeed, kernels, torch_parallel

    if "accelerate" in sys.modules:
        accelerate.read(script)
    torch_parallel.read(script)
    if "deepspeed" in sys.modules:
        deepspeed.read(script)
    kernels.read(script)
