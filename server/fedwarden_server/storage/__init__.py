"""The run directory: a SQLite journal beside safetensors files."""
