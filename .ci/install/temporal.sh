. "$(dirname "$0")/../tools.sh"

install_conda_program temporalio-cli temporal
