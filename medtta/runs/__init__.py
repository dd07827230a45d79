"""A study: its config, its streams of cases, and its folder on disk."""
