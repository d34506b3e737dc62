"""Results as tables. Renderers compute nothing."""
