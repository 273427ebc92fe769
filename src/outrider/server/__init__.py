"""The HTTP server. This file imports nothing: only `outrider serve` pays for FastAPI, and only replicas for Ray."""
