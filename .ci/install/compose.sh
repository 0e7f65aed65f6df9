. "$(dirname "$0")/../tools.sh"

install_conda_program docker-compose docker-compose
install_python_environment kubernetes-validate kubernetes-validate
