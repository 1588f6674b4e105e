"""`fedwarden doctor`. It changes nothing, so it is safe beside a running client."""
