"""The self-check of `outrider doctor`. It makes its own small models, which the project's tests use too."""
