"""A dataset, partitioned among the clients and held out for validation and testing."""
