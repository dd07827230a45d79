"""Every key of a config, described once, and reading one from YAML. Nothing here loads torch."""
