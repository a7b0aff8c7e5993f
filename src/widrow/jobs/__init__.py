"""File-to-file jobs: each reads blocks from a reader, runs a task, and passes the result to a writer."""
