"""Loading trained networks, and one view of any of them."""
