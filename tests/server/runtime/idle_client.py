"""Connects, and then idles until it is killed."""

import signal
import sys

from fedwarden_client import connect

with connect(sys.argv[1]) as federation:
    print(federation.standing, flush=True)
    signal.pause()
