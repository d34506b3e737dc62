"""Built-in plugins that add training, sharding and quantization rules."""
