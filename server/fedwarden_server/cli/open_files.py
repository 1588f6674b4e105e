"""The process's limit on open files."""

import resource

# `serve` needs a socket and a file for each client, and `backup` a file for each kept update.
_MAX_OPEN_FILES = 1 << 16


def raise_open_file_limit() -> None:
    """Raises the soft limit, as far as the hard limit allows."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(_MAX_OPEN_FILES, hard)), hard))
