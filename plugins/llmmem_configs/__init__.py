"""Built-in plugins that read training configs."""
