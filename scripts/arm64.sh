# Sourced after common.sh: an arm64 Python under qemu-user, and a build for it. Needs Debian, but not root.

arm64=$(realpath -m "${OUTRIDER_CHECK_DIR:-$work}/arm64")
sysroot=$arm64/sysroot

# apt gets a state of its own, in which the machine is an arm64 with nothing installed.
unpack_python() {
  mkdir -p "$arm64"/apt/{lists,archives}/partial
  touch "$arm64/apt/status"
  local apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o APT::Sandbox::User="$(id -un)"
    -o Dir::State="$arm64/apt" -o Dir::State::status="$arm64/apt/status" -o Dir::Cache="$arm64/apt")
  "${apt[@]}" update
  "${apt[@]}" install --download-only --no-install-recommends python3 libpython3-dev libstdc++6
  for package in "$arm64"/apt/archives/*.deb; do dpkg-deb --extract "$package" "$sysroot"; done
  [[ -e $sysroot/lib ]] || ln -s usr/lib "$sysroot/lib"
}

# QEMU_CPU chooses the processor that it runs on.
write_launcher() {
  cat >"$arm64/python" <<SH
#!/bin/sh
exec qemu-aarch64 -cpu "\${QEMU_CPU:-neoverse-n1}" -L "$sysroot" "$sysroot/usr/bin/python3" -s "\$@"
SH
  chmod +x "$arm64/python"
}

# Usage: install_wheels PYTHON_VERSION. It does nothing if the requirements are those of the last time.
install_wheels() {
  python - "$sources/pyproject.toml" >"$arm64/requirements.txt" <<'PYTHON'
import pathlib
import sys
import tomllib

project = tomllib.loads(pathlib.Path(sys.argv[1]).read_text())["project"]
print(*project["dependencies"], "hypothesis", "pytest", "pytest-timeout", "safetensors", "scipy", sep="\n")
PYTHON
  cmp -s "$arm64/requirements.txt" "$arm64/installed.txt" && return
  python -m pip install --quiet --no-compile --upgrade --only-binary=:all: --requirement "$arm64/requirements.txt" \
    --platform=manylinux_2_{17..36}_aarch64 --platform manylinux2014_aarch64 --python-version "$1" \
    --target "$sysroot/usr/lib/python3/dist-packages"
  cp "$arm64/requirements.txt" "$arm64/installed.txt"
}

# Builds the package into $work/site, for $arm64/python to run.
build_arm64_package() {
  need apt-get Debian
  need qemu-aarch64 qemu-user
  need aarch64-linux-gnu-g++ g++-aarch64-linux-gnu
  [[ -x $arm64/python ]] || unpack_python
  write_launcher
  local version
  version=$("$arm64/python" -c 'import sysconfig; print(sysconfig.get_python_version())')
  install_wheels "$version"
  build_package -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ \
    -DPython_EXECUTABLE="$arm64/python" -DPython_INCLUDE_DIR="$sysroot/usr/include/python$version" \
    -DCMAKE_CXX_FLAGS="-idirafter $sysroot/usr/include"
}
