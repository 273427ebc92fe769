"""Each API, as a translation: its request to a `Job`, and the job's updates to its answer and events."""
