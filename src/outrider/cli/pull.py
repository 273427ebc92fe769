"""`outrider pull`."""

import dataclasses

from outrider.backends.packed_copies import packed_copies
from outrider.checkpoints.hub_name import MAIN
from outrider.checkpoints.opening import means_repo
from outrider.checkpoints.usage import disk_bytes
from outrider.cli import output
from outrider.cli.flags import Model
from outrider.cli.loading import download
from outrider.cli.wording import explain
from outrider.errors import OptionError
from outrider.loading import Progress
from outrider.options import EngineOptions
from outrider.service.opening import load_service, open_files
from outrider.sizes import format_size


def pull(model: Model, *, options: EngineOptions) -> None:
    """Download a model or refresh it, and pack its weights, so that its first start is quick.

    The packed copy is for the engine options that are given, such as --weights.
    """
    if options.revision is None and (name := means_repo(model)) and name.revision is None:
        options = dataclasses.replace(options, revision=MAIN)
    files = open_files(model, options)
    checkpoint = download(files, options)
    try:
        load_service(files, options, Progress()).close()
    except OptionError as error:
        output.note(f"Warning: it is here, but not packed. {explain(error)}")
    packed_bytes = disk_bytes(packed_copies(checkpoint.weight_files))
    packed = f", and {format_size(packed_bytes)} packed" * bool(packed_bytes)
    output.write(f"{checkpoint.name} is here: {format_size(disk_bytes(checkpoint.weight_files))} of weights{packed}.\n")
