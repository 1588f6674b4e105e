"""The named queries of the journal, one module for each table."""
