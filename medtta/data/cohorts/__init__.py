"""Finding a site's cases, and pairing scans with labels."""
