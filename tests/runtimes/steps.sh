# The steps that recipes are written in. An edit here rebuilds every environment.
#
# NAME/recipe.sh defines two functions:
#   system   states what the machine must have; runs on every install
#   build    fills $env_dir; runs once, in a scratch folder, and may read the files in $recipe_dir (NAME/recipe/)

# MXNet's NumPy has no wheel after 3.11, and JAX none before it.
base_python=python3.11

create_venv() {
  "$base_python" -m venv "$env_dir"
}

# The environments that want the development torch borrow one copy of it, which pip then takes as installed.
create_venv_with_torch() {
  local version=2.13.0
  local shared=$cache/torch-$version-$base_python
  (
    lock "$shared.lock"
    if [[ ! -e $shared/.built || ! -x $shared/bin/python ]]; then
      env_dir=$shared
      rm -rf "$env_dir"
      create_venv
      pip_install "torch==$version" numpy
      # Before four ranks each compile what they import.
      env -u PYTHONDONTWRITEBYTECODE "$env_dir/bin/python" -c 'import torch._dynamo'
      touch "$env_dir/.built"
    fi
  )
  create_venv
  env_dir=$shared site_packages >"$(site_packages)/shared-torch.pth"
}

site_packages() {
  "$env_dir/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))'
}

create_conda_env() {
  micromamba create --yes --quiet --prefix "$env_dir" --override-channels --channel conda-forge pip "$@"
}

# The tests import a small part of most packages, and write its bytecode then.
pip_install() {
  "$env_dir/bin/python" -m pip install --no-compile --no-warn-script-location --progress-bar off "$@"
}

install_test_tools() {
  pip_install 'pytest>=8' 'pytest-timeout>=2.3' 'hypothesis>=6.100'
}
