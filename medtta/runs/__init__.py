"""Studies: `medtta run` on a config's sites, and the commands that read its source scans."""
