"""Metrics, paired statistics and their tables. Nothing here needs torch."""
