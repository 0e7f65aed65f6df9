. "$(dirname "$0")/../tools.sh"

install_debian_packages postgresql
install_conda_program seaweedfs weed
