# Sourced by the scripts that make a build of their own and leave the checkout's alone.
# Those that run tests need CMake, and a `python` that has the test extra. Their arguments go to pytest.
# Set OUTRIDER_CHECK_DIR to keep downloads and builds between runs.

cd "$(dirname "${BASH_SOURCE[0]}")/.."

fail() {
  echo "$(basename "$0"): $*" >&2
  exit 1
}

need() {
  command -v "$1" >/dev/null || fail "$1 was not found. Install $2."
}

need python "Python, or activate its environment"

if [[ -n ${OUTRIDER_CHECK_DIR:-} ]]; then
  work=$(realpath -m "$OUTRIDER_CHECK_DIR/$(basename "$0")")
  mkdir -p "$work"
else
  work=$(mktemp -d)
  trap 'rm -rf "$work"' EXIT
fi

sources=.

# Builds the package in $sources into $work/site. The arguments go to CMake.
build_package() {
  need cmake CMake
  [[ -d $work/tools/nanobind ]] || python -m pip install --quiet --target "$work/tools" nanobind
  cmake -S "$sources" -B "$work/build" --log-level=WARNING -DCMAKE_BUILD_TYPE=Release -DOUTRIDER_WERROR=ON \
    -Dnanobind_DIR="$work/tools/nanobind/cmake" -DPython_EXECUTABLE="$(command -v python)" "$@"
  cmake --build "$work/build" --parallel "${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}"
  rm -rf "$work/site"
  mkdir "$work/site"
  tar -C "$sources/src" --exclude='*.so' --exclude=__pycache__ -c outrider | tar -C "$work/site" -x
  cmake --install "$work/build" --prefix "$work/site"
}

# Usage: expect_isas ARCHITECTURE MODEL=SETS... Each of those processors of qemu's must be found to run those sets.
expect_isas() {
  local architecture=$1 each found
  shift
  need "qemu-$architecture" qemu-user
  "$architecture-linux-gnu-g++" -std=c++17 -O2 -static cmake/print_isas.cpp -o "$work/print_isas"
  for each; do
    found=$("qemu-$architecture" -cpu "${each%=*}" "$work/print_isas" 2>/dev/null) || found=crash
    [[ $found == "${each##*=}" ]] || fail "On ${each%=*}, the kernel sets are $found, and not ${each##*=}."
  done
}

# Usage: run_kernel_tests ISA PYTHON [PYTEST ARGUMENTS]. The build must offer that kernel set.
run_kernel_tests() {
  local isa=$1 interpreter=$2 files
  shift 2
  # transformers runs here and first: it is absent or very slow where the tests run.
  export OUTRIDER_ORACLE_CACHE=${OUTRIDER_ORACLE_CACHE:-$work/oracle}
  python -m tests.support.oracle
  export PYTHONPATH=$work/site
  "$interpreter" - "$work/site" "$isa" <<'PYTHON'
import sys

from outrider.backends.native import _native

site, isa = sys.argv[1:]
assert _native.__file__.startswith(site), f"{_native.__file__} hides the build under test: is it an editable install?"
assert isa in _native.usable_isas(), f"this build and processor cannot run {isa}"
print("Kernel sets:", *_native.usable_isas())
PYTHON
  # Only files with the marker are collected, as the others may import torch.
  mapfile -t files < <(grep -rl --include='test_*.py' 'mark\.kernels' tests | sort)
  # Capturing file descriptors would swallow a sanitizer's last words.
  "$interpreter" -m pytest -m kernels -p no:cacheprovider --capture=sys --timeout=3600 "${files[@]}" "$@"
}

# The test files that run kernels on a GPU, real or emulated.
gpu_kernel_tests() {
  grep -lE 'support\.(twins|on_gpu)' tests/backends/cuda/test_*.py | grep -v test_nvidia.py
}
