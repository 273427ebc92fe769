"""What several test folders share."""

from pathlib import Path

FIXTURES = Path(__file__).parents[1] / "fixtures"
TINY = FIXTURES / "qwen35-tiny"
GREETING = "Hello! 👋 How can I help?"  # its answer to "Hello"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
