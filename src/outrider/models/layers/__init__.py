"""The blocks that families are built from, and their GGUF mappings."""
