"""Backups of a run directory: the archive format, and how one is made and restored."""
