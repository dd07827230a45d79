"""Reading and writing scans and masks, in every format."""
