"""MONAI bundles. Their configs can hold Python, which runs only with `trust: true`."""
