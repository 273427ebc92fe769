"""Ollama's API: its requests, its answers and its lists of models."""
