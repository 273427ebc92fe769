"""Measures the time to the first token after an image with SmolVLM, Outrider and transformers in turns.

Each run starts from a new PNG file's bytes, so that no cache helps. Run it on an idle machine.
"""

import argparse
import io
import statistics
import sys
import time
from collections.abc import Callable
from itertools import count

from PIL import Image, ImageDraw, ImageFont

from benchmarks import machine
from outrider import LLM, SamplingParams
from outrider.backends.native.device import choose_isa
from outrider.host import usable_cores

MODEL, QUESTION = "HuggingFaceTB/SmolVLM-256M-Instruct", "What does the screen say?"
TILE_PIXELS, TILE_TOKENS = 512, 64

FirstToken = Callable[[bytes], int]  # takes an image file, and gives the prompt's length


def screenshot(number: int) -> bytes:
    picture, file = Image.new("RGB", (1280, 800), "white"), io.BytesIO()
    draw = ImageDraw.Draw(picture)
    draw.rectangle((0, 0, 1280, 60), "navy")
    draw.text((80, 300), f"Build {number} passed", "black", ImageFont.load_default(96))
    picture.save(file, "PNG")
    return file.getvalue()


def chat(image: object) -> list[dict[str, object]]:
    return [{"role": "user", "content": [{"type": "image", "image": image}, {"type": "text", "text": QUESTION}]}]


def transformers_engine(dtype: str, threads: int, side: int) -> FirstToken:
    import torch
    from transformers import AutoModelForImageTextToText, AutoProcessor

    torch.set_num_threads(threads)
    processor = AutoProcessor.from_pretrained(MODEL, size={"longest_edge": side * TILE_PIXELS})
    model = AutoModelForImageTextToText.from_pretrained(MODEL, dtype=getattr(torch, dtype))
    text = processor.apply_chat_template(chat(None), add_generation_prompt=True)

    def first_token(file: bytes) -> int:
        inputs = processor(text=text, images=[Image.open(io.BytesIO(file))], return_tensors="pt")
        with torch.inference_mode():
            model.generate(**inputs, max_new_tokens=1, do_sample=False)
        return int(inputs["input_ids"].shape[1])

    return first_token


def measure(engines: dict[str, FirstToken], repeats: int) -> tuple[dict[str, list[float]], int]:
    """Each engine's seconds, after a run to warm it up, and the prompt's length."""
    numbers = count()
    lengths = {name: engine(screenshot(next(numbers))) for name, engine in engines.items()}
    if len(set(lengths.values())) > 1:
        sys.exit(f"The engines' prompts differ in length: {lengths}.")
    seconds: dict[str, list[float]] = {name: [] for name in engines}
    for turn in range(repeats):
        for name in list(engines)[:: -1 if turn % 2 else 1]:
            file = screenshot(next(numbers))
            machine.wait_until_idle()
            began = time.perf_counter()
            engines[name](file)
            seconds[name].append(time.perf_counter() - began)
    return seconds, max(lengths.values())


def main() -> None:
    import torch

    parser = argparse.ArgumentParser(prog="python -m benchmarks.images", description=__doc__)
    add = parser.add_argument
    add("--side", type=int, choices=range(1, 5), default=4, help="tiles along the longer edge; default: the model's 4")
    add("--threads", type=int, choices=range(1, 1025), default=usable_cores(), metavar="N", help="for both engines")
    add("--repeats", type=int, choices=range(1, 100), default=5, metavar="N", help="default: 5")
    arguments = parser.parse_args()
    side, threads = arguments.side, arguments.threads
    print(f"{machine.cpu_name()}; threads: {threads}; {choose_isa()} kernels.")
    with LLM(MODEL, threads=threads, max_image_tokens=(side * side + 1) * TILE_TOKENS, progress=False) as llm:
        params = SamplingParams(temperature=0, max_tokens=1)
        engines: dict[str, FirstToken] = {"Outrider, q8": lambda file: llm.chat(chat(file), params).stats.prompt_tokens}
        for dtype in ["float32", *["bfloat16"] * torch.ops.mkldnn._is_mkldnn_bf16_supported()]:
            engines[f"transformers, {dtype}"] = transformers_engine(dtype, threads, side)
        seconds, length = measure(engines, arguments.repeats)
    print(f"A prompt of {length} tokens; the median of {arguments.repeats}.\n\n| engine | seconds |\n|---|---|")
    for name, own in seconds.items():
        print(f"| {name} | {statistics.median(own):.2f} ({min(own):.2f}-{max(own):.2f}) |")
    ours, *peers = map(statistics.median, seconds.values())
    print(f"\nOutrider's time over transformers' best: {ours / min(peers):.2f}")


if __name__ == "__main__":
    main()
