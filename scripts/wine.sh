# Sourced after common.sh: Windows' own Python under wine, and a build for it.

python_version=3.12
windows=$work/python  # conda-forge's build, with Microsoft's C library
export WINEPREFIX=$work/prefix WINEDEBUG=${WINEDEBUG:--all}
export WINEDLLOVERRIDES="ucrtbase=n,b;mscoree=;mshtml=;winemenubuilder.exe="  # NumPy needs more than wine's ucrtbase has

install_windows_python() {
  micromamba create -qy -p "$work/host-python" -c conda-forge "python=$python_version"  # for CMake to ask
  micromamba create -qy -p "$windows" --platform win-64 -c conda-forge "python=$python_version"
  rm -rf "$windows/lib" "$windows/DLLs/_wmi.pyd"  # the first is a twin of Lib, and wine 8 aborts in the second
  # Rust's library calls this function, which wine 8 lacks.
  x86_64-w64-mingw32-g++-posix -shared -x c++ - -o "$windows/bcryptprimitives.dll" <<'CPP'
extern "C" unsigned char SystemFunction036(void* data, unsigned long size);
extern "C" __declspec(dllexport) int ProcessPrng(void* data, unsigned long long size) {
  return SystemFunction036(data, size);
}
CPP
}

# The dependencies, and the test extra less what tests/support/without_torch.py names.
install_windows_wheels() {
  python - >"$work/requirements.txt" <<'PYTHON'
import pathlib
import re
import tomllib

from tests.support.without_torch import ABSENT

project = tomllib.loads(pathlib.Path("pyproject.toml").read_text())["project"]
extra = project["optional-dependencies"]["test"]
print(*project["dependencies"], *(line for line in extra if re.match(r"[\w-]+", line)[0] not in ABSENT), sep="\n")
PYTHON
  cmp -s "$work/requirements.txt" "$work/installed.txt" && return
  # Unlike pip, uv reads a requirement's markers for the target.
  [[ -x $work/tools/bin/uv ]] || python -m pip install --quiet --target "$work/tools" uv
  "$work/tools/bin/uv" pip install --quiet --only-binary=:all: --requirement "$work/requirements.txt" \
    --python-platform x86_64-pc-windows-msvc --python-version "$python_version" --target "$windows/Lib/site-packages"
  cp "$work/requirements.txt" "$work/installed.txt"
}

# Builds the package, and installs it in the Windows Python. The arguments go to CMake.
build_windows_package() {
  need wine "wine and wine64"
  need x86_64-w64-mingw32-g++-posix g++-mingw-w64-x86-64-posix
  need micromamba micromamba
  [[ -e $windows/bcryptprimitives.dll ]] || install_windows_python
  install_windows_wheels
  build_package -DCMAKE_SYSTEM_NAME=Windows -DCMAKE_SYSTEM_PROCESSOR=AMD64 -DNB_SUFFIX=.pyd \
    -DCMAKE_CXX_COMPILER=x86_64-w64-mingw32-g++-posix -DPython_EXECUTABLE="$work/host-python/bin/python" \
    -DPython_INCLUDE_DIR="$windows/include" -DPython_LIBRARY="$windows/libs/python${python_version/./}.lib" "$@"
  echo "Z:$work/site" >"$windows/Lib/site-packages/outrider.pth"
  # Wine 8 aborts in this function, which shutil can do without.
  echo 'import _winapi; vars(_winapi).pop("CopyFile2", None)' >"$windows/Lib/site-packages/wine.pth"
}

# Runs a command of this machine where it can start `wine`: with only loopback, and leaving no process behind.
with_wine() {
  need unshare util-linux
  need ip iproute2
  local hub
  hub=$(python -c 'from huggingface_hub import constants; print(constants.HF_HUB_CACHE)')
  # Wine 8 says that it has made a link, and makes none. Most users of Windows may make none either.
  env -u PYTHONPATH -u PYTHONDONTWRITEBYTECODE -u PYTHONPYCACHEPREFIX -u XDG_CACHE_HOME -u HF_HOME \
    -u HF_HUB_ETAG_TIMEOUT -u DISPLAY -u WAYLAND_DISPLAY LC_ALL=C.UTF-8 \
    HF_HUB_CACHE="Z:$hub" HF_HUB_DISABLE_SYMLINKS=1 WINDOWS_PYTHON="$windows/python.exe" \
    unshare --map-root-user --net --pid --fork --kill-child --mount-proc bash -c '
      ip link set lo up
      mkdir -p "$WINEPREFIX"
      { wineserver --persistent && wine wineboot; } </dev/null >/dev/null 2>&1
      "$@"
      status=$?
      wineserver --kill
      wineserver --wait
      exit $status' - "$@"
}

# Under wine 8, Python does not start unless each of its streams is a pipe or a terminal.
windows_python() {
  true | with_wine wine "$windows/python.exe" "$@" 2>&1 | cat
}
