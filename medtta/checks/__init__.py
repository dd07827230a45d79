"""Before a run: writing a first config, and finding every problem in one."""
