"""`medtta serve`: scans arrive in a folder or over the network, and masks go back."""
