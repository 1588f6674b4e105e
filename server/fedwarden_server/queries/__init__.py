"""Read-only queries on the journal, shared by the commands, the dashboard and the metrics."""
