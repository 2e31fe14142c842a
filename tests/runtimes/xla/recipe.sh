# PyTorch/XLA, for its CPU device. Run it with PJRT_DEVICE=CPU and TPU_SKIP_MDS_QUERY=1: without them it can ask a
# cloud metadata server for a TPU.

system() {
  need_micromamba
}

build() {
  # torch_xla needs the torch of its own release, whose PyPI build brings gigabytes of CUDA libraries.
  create_conda_env python=3.11 'pytorch-cpu=2.9.1=cpu_generic*' numpy
  pip_install torch_xla==2.9.0
}
