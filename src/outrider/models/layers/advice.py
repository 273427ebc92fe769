"""A publisher's advice on sampling, where several families share it."""

QWEN3_ADVICE = (
    "For Qwen3, Qwen advises top-k 20, with temperature 0.6 and top-p 0.95 for thinking, and 0.7 and 0.8 without."
)
