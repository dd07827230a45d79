"""From a scan to a network's input, and from its logits back to the scan's grid."""
