# MXNet's last release, with mpi4py and mpiexec. There is no torch here, so an adapter that needed it would fail.

system() {
  # For libgomp and libquadmath, which MXNet's wheel links to and does not bundle.
  need_command gcc gcc
}

build() {
  create_venv
  # MXNet uses np.bool, which NumPy 1.24 removed.
  pip_install mxnet==1.9.1 numpy==1.23.5 mpi4py==4.1.2 mpich==5.0.2
}
