"""Each API, as two translations: a body to a `GenerationRequest`, and deltas to a response or its events."""
