# torch with mpi4py and mpiexec, for a plugin. There is no other runtime here.

system() {
  :
}

build() {
  create_venv_with_torch
  pip_install 'nvidia-cuda-nvrtc-cu12~=12.9.0' # for emulated CUDA
  pip_install mpi4py==4.1.2 mpich==5.0.2
}
