"""What commissioning leaves behind: the site's model, and the evidence for it."""
