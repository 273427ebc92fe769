"""The options of `outrider train-head`."""

import os
from dataclasses import dataclass

from outrider.checks import Options, flag, number, option, path, text, whole_number
from outrider.errors import OptionError
from outrider.options import EngineOptions, disk_size, memory_size, weight_format


@dataclass(frozen=True, kw_only=True)
class TrainingOptions(Options, kind="training option"):
    minutes: float | None = option(
        None,
        number(0, 1e6, above_least=True),
        "The time for all but the download. By default 30, or what the unfinished run was given.",
    )
    start_from: str | os.PathLike[str] | None = option(
        None, path, "A trained head to start from. By default the model's own MTP head, if it has a dense one."
    )
    from_scratch: bool = option(False, flag, "Start a new head, even if the model has one.")
    overwrite: bool = option(
        False, flag, "Replace the head in the folder, or an unfinished run that cannot be resumed."
    )
    disk_limit: int | None = option(None, disk_size, "The most that the text and its states take. By default 8GiB.")
    draft_vocab: int | None = option(
        None, whole_number(1), "How many tokens the head scores. By default, those that make up 98% of the text."
    )
    seed: int = option(0, whole_number(0, 2**31 - 1), "Of the text and the first weights.")
    weights: str = option("auto", weight_format, "The model's format, as in `run`.")
    threads: int | None = option(None, whole_number(1, 1024), "By default, the usable physical cores.")
    memory: int | None = option(None, memory_size, "The engine's budget while it writes the text, as in `run`.")
    device: str = option("cpu", text, "Where torch trains, such as cuda. The text is always written on the CPU.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.start_from and self.from_scratch:
            raise OptionError("Both start_from and from_scratch are given. Choose one.")

    @property
    def engine(self) -> EngineOptions:
        shared = {name: getattr(self, name) for name in ("weights", "threads", "memory")}
        return EngineOptions(**shared, speculate="off", prefix_cache=False)

    @property
    def disk_limit_bytes(self) -> int:
        return self.disk_limit or 8 << 30
