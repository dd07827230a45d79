"""One reader and writer for each family of image files."""
