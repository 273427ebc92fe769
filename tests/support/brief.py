"""A pytest plugin for qemu, where one test of the whole engine takes half a minute: `-p` and this module.

Of those that run over every family and format, it keeps a few. The kernels that they miss are in test_blocks.py.
"""

import pytest

# With the formats of weights, KV and state.
_KEPT = {
    "llama": [("f32", "f32", "f32"), ("q4", "f16", "bf16")],
    "qwen35": [("q8", "f16", "f32"), ("bf16", "q8", "bf16")],
    "kimi_k3": [("q4", "f32", "f32"), ("q8", "q8", "bf16"), ("q4", "q8", "bf16")],
}


def _is_kept(item):
    params = item.callspec.params if hasattr(item, "callspec") else {}
    family = params.get("random_model")
    if family not in _KEPT:
        return family is None
    return "formats" not in params or params["formats"] in _KEPT[family]


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    config.hook.pytest_deselected(items=[item for item in items if not _is_kept(item)])
    items[:] = filter(_is_kept, items)
