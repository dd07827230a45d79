"""What every command shares: the way from a config and a scan to a mask, its row and its files."""
