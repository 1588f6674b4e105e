"""The experiments of the two papers that Fedwarden implements."""
