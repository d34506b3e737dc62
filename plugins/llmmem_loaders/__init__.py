"""Built-in plugins that turn a name into an empty model."""
