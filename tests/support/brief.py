"""A pytest plugin for qemu, where one whole-engine test takes half a minute: `-p` and this module.

Such tests keep only the families that between them use every kernel, and those share out the formats.
"""

import pytest

from outrider.doctor.configs import KERNEL_FAMILIES


def _is_kept(item):
    params = item.callspec.params if hasattr(item, "callspec") else {}
    family = params.get("random_model")
    if family not in KERNEL_FAMILIES:
        return family is None
    if "formats" not in params:
        return True
    [formats] = (mark.args[1] for mark in item.iter_markers("parametrize") if mark.args[0] == "formats")
    return params["formats"] in formats[KERNEL_FAMILIES.index(family) :: len(KERNEL_FAMILIES)]


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    config.hook.pytest_deselected(items=[item for item in items if not _is_kept(item)])
    items[:] = filter(_is_kept, items)
