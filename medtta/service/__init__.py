"""Daily use: scans in, masks out, with one method and no labels."""
