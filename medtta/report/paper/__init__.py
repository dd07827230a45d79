"""`medtta compare`: several runs as one table and one figure."""
