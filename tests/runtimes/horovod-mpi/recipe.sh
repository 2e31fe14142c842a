# conda-forge's prebuilt Horovod. It has the MPI controller, and the oldest Python and torch that syncbn supports.

system() {
  need_micromamba
}

build() {
  # torch 2.1 predates NumPy 2.
  create_conda_env python=3.9 horovod=0.28.1 'pytorch=2.1.*=cpu*' 'numpy<2' mpich
}
