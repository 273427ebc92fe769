"""Writes the records that a release lacks. `scripts/record-release` builds the release, and runs this.

Usage: python -m tests.releases.record RELEASE SITE [KERNEL SET]
SITE is the folder that holds the release's package. Given a kernel set, it records only that set's bits.
"""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import outrider
from outrider.backends.native._native import usable_isas
from tests.releases import RECORDS, REPLACED, interface, stored
from tests.releases.bits import CASES
from tests.releases.models import write_model

_LINE_LENGTH = 120


def record_bits(folder, models, isa):
    os.environ["OUTRIDER_ISA"] = isa
    _write(folder / "bits" / f"{isa}.json", lambda: {name: CASES[name](models) for name in _case_names(folder)})


def record_all(folder, models, scratch):
    for isa in usable_isas():
        record_bits(folder, models, REPLACED.get(isa, isa))
    os.environ["OUTRIDER_ISA"] = "portable"
    _write(folder / "python.json", interface.describe_python)
    _write(folder / "commands.json", interface.describe_commands)
    _write(folder / "engine-options.json", interface.describe_engine_options)
    _write(folder / "routes.json", lambda: interface.describe_routes(write_model(models, "tiny")))
    if not (folder / "stored").exists():
        files = scratch / "stored"
        _write(files / "expected.json", lambda: stored.write_files(models, files, scratch))
        shutil.copytree(files, folder / "stored")


def _case_names(folder):
    """A set that is recorded later gets the cases that the others have."""
    earlier = next((folder / "bits").glob("*.json"), None)
    return json.loads(earlier.read_text(encoding="utf-8")) if earlier else CASES


def _write(file, observe):
    if not file.exists():
        text = _laid_out(observe())
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text + "\n", encoding="utf-8")
        print(f"Wrote {file}")


def _laid_out(value, indent=""):
    """JSON, in which what fits a line has one."""
    line = json.dumps(value, ensure_ascii=False)
    if len(line) <= _LINE_LENGTH or not isinstance(value, dict):
        return line
    members = (f"{indent} {json.dumps(key)}: {_laid_out(inner, indent + ' ')}" for key, inner in value.items())
    return "{\n" + ",\n".join(members) + f"\n{indent}}}"


def main(release, site, isa=None):
    if not Path(outrider.__file__).is_relative_to(site):
        sys.exit(f"{outrider.__file__} hides the release's build: is it an editable install?")
    os.environ["OUTRIDER_WEIGHT_CACHE"] = "off"
    with tempfile.TemporaryDirectory() as models, tempfile.TemporaryDirectory() as scratch:
        if isa:
            record_bits(RECORDS / release, Path(models), isa)
        else:
            record_all(RECORDS / release, Path(models), Path(scratch))


if __name__ == "__main__":
    main(*sys.argv[1:])
