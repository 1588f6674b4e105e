"""A networked federation on this machine, with malicious clients."""
