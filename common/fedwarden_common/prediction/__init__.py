"""`fedwarden predict`: applies an exported model to data without labels."""
