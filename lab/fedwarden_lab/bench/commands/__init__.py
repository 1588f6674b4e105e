"""`fedwarden bench commands`: commands and other jobs at a usual size and ten times it."""
