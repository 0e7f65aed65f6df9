. "$(dirname "$0")/../tools.sh"

install_debian_packages prometheus chromium
install_conda_program jaeger-all-in-one jaeger-all-in-one
# The tests run only rotel's Rust executable, and its latest release has no wheel for Python 3.15.
install_python_environment rotel rotel==0.0.1a15 --python-version 3.11 --no-deps --target "$TOOLS/rotel/wheel"
