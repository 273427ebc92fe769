# Sourced after common.sh by the scripts that install the package as a user would.

need git Git
unset PYTHONPATH

repository=$PWD
first_command=$(sed -n 's/^pip install \. && //p' README.md)
[[ $first_command == "outrider run "* ]] || fail "README.md has no line that begins: pip install . && outrider run"

rm -rf "$work/elsewhere"
mkdir "$work/elsewhere"

# Usage: check_install NAME PYTHON SEARCH_PATH [PIP ARGUMENT...]
# Installs into a new $work/venv, outside the checkout, and runs the README's first command. Beside the environment's
# own programs, pip and Outrider find only those on SEARCH_PATH.
check_install() (
  name=$1 path=$work/venv/bin${3:+:$3} shell=$BASH
  cd "$work/elsewhere"
  rm -rf "$work/venv"
  "$2" -m venv "$work/venv"
  shift 3

  SECONDS=0
  PATH=$path pip install --quiet "$@"
  # Its own folder of packed weights, so that this is a first start.
  PATH=$path OUTRIDER_WEIGHT_CACHE=$work/venv/weights "$shell" -c "$first_command --temperature 0 --max-tokens 64" >"$name.txt"
  seconds=$SECONDS
  grep -q -i -E "light|scatter" "$name.txt" || fail "$name: the answer makes no sense: $(cat "$name.txt")"
  [[ -f first.txt ]] || cp "$name.txt" first.txt
  cmp -s first.txt "$name.txt" || fail "$name: the answer is not that of the first install."

  package=$(echo "$work"/venv/lib/python*/site-packages/outrider)
  [[ ! -e $package/../torch ]] || fail "$name: torch was installed."
  diff <(git -C "$repository/src/outrider" ls-files | sort) \
    <(cd "$package" && find . -type f ! -name '_native.*.so' ! -name '*.pyc' | cut -c3- | sort) ||
    fail "$name: the package lacks tracked files (<), or has others (>)."
  for licence in LICENSE src/outrider/server/{cl100k_base/LICENSE,page/vendor/LICENSES.txt}; do
    [[ -f $(echo "$package"-*.dist-info)/licenses/$licence ]] || fail "$name: $licence is not among its licences."
  done
  echo "$name: installed and answered in $seconds s"
)

# Usage: setting KEY... Prints a value of pyproject.toml: a list with a line for each item.
setting() {
  python - "$repository/pyproject.toml" "$@" <<'PYTHON'
import functools
import pathlib
import sys
import tomllib

value = functools.reduce(dict.__getitem__, sys.argv[2:], tomllib.loads(pathlib.Path(sys.argv[1]).read_text()))
print(*value if isinstance(value, list) else [value], sep="\n")
PYTHON
}

# Usage: install_tools PACKAGE... Their programs go in $work/tools/bin.
install_tools() {
  [[ -d $work/tools ]] || python -m venv "$work/tools"
  "$work/tools/bin/pip" install --quiet --no-compile "$@"
}
