# Shared by the scripts in install/. Each function does nothing when its work is already done.
set -euo pipefail

TOOLS=${TEST_TOOLS:-$HOME/.cache/adktrace-test-tools}
mkdir -p "$TOOLS/bin"

# install_debian_packages PACKAGE...
install_debian_packages() {
  dpkg -s "$@" >/dev/null 2>&1 && return
  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "$@" >/dev/null
}

# install_conda_program PACKAGE PROGRAM
install_conda_program() {
  [ -x "$TOOLS/bin/$2" ] && return
  micromamba create -y -q -p "$TOOLS/conda-$2" -c conda-forge "$1" >/dev/null
  ln -sf "$TOOLS/conda-$2/bin/$2" "$TOOLS/bin/$2"
}

# install_python_environment NAME PIP_ARGUMENT...
install_python_environment() {
  local directory=$TOOLS/$1
  shift
  [ "$(cat "$directory/.installed" 2>/dev/null)" = "$*" ] && cmp -s <(python3 -V) <("$directory/bin/python" -V) && return
  python3 -m venv --clear "$directory"
  "$directory/bin/python" -m pip install --quiet "$@"
  echo "$*" >"$directory/.installed"
}
