"""Running a model that has no weights."""
