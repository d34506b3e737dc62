"""Other people's measurements on real GPUs, each turned into the llmmem settings that describe it."""
