# Horovod's last release, unedited, built against current torch with the Gloo controller.

system() {
  need_command g++ g++
  need_command make make
  need_command cmake cmake
}

build() {
  create_venv_with_torch
  pip_install 'nvidia-cuda-nvrtc-cu12~=12.9.0' # for emulated CUDA
  pip_install wheel cloudpickle psutil pyyaml packaging cffi

  # Horovod's CMake fixes C++14 and -O3. torch's headers need C++20, and -O1 builds faster. The last flag wins.
  # Two files read those headers, which takes a third of the build, so one includes the other.
  cat >cxx <<'EOF'
#!/bin/bash
case ${!#} in
*/torch/adapter_v2.cc) set -- "${@:1:$#-1}" -x c++ /dev/null ;;
*/torch/mpi_ops_v2.cc) set -- "$@" -include "$(dirname "${!#}")/adapter_v2.cc" ;;
esac
exec g++ "$@" -std=c++20 -O1 -g0 -w --param=ggc-min-heapsize=1000000
EOF
  chmod +x cxx
  export CXX=$PWD/cxx
  export MAKEFLAGS=-j$(nproc)
  # CMake 4 refuses the minimum versions that the bundled libraries declare.
  export CMAKE_POLICY_VERSION_MINIMUM=3.5
  export HOROVOD_WITH_PYTORCH=1 HOROVOD_WITH_GLOO=1
  export HOROVOD_WITHOUT_MPI=1 HOROVOD_WITHOUT_TENSORFLOW=1 HOROVOD_WITHOUT_MXNET=1 HOROVOD_WITHOUT_NVTX=1
  # pip's cache could hold a wheel that was built against another torch.
  pip_install --no-build-isolation --no-deps --no-cache-dir horovod==0.28.1
}
