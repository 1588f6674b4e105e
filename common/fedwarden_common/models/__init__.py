"""The built-in networks, building a model from a MODEL argument, and access to a model's state."""
