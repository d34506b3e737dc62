"""Training frameworks' config files: parsing them, handing each to its reader, and merging them under the flags."""
