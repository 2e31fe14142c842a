# torch with mpi4py and mpiexec, for a plugin. There is no other runtime here.

system() {
  :
}

build() {
  create_venv_with_torch
  pip_install mpi4py==4.1.2 mpich==5.0.2
}
