"""A finished run as tables, figures and one HTML page. Nothing here needs torch."""
