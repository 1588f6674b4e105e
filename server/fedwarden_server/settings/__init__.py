"""The schema of `fedwarden.toml`, and reading and writing that file."""
