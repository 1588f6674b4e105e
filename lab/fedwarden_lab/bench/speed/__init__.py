"""The speed benchmarks. Each measures its baseline in the same run, and needs Linux."""
