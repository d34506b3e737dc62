"""Searching over settings: for the most that fits, for the least change that makes a job fit, or for a table."""
