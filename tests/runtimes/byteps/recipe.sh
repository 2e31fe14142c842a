# BytePS's last release, built against current torch for a machine with no GPU (x86-64 only).
#
# The C++ core, ps-lite, scheduler, server, bpslaunch and DistributedOptimizer are real. CUDA and NCCL are replaced by
# the host-memory stand-in in recipe/, a leak is mended, and one spinning loop gains a sleep.

release=byteps-0.2.5.post15
release_sha256=9d6a3c5be4c4b5a172739744bb32725c433f9a9f63794e1885e7376ff4eea99f

system() {
  [[ $(uname -m) == x86_64 ]] || fail "BytePS uses AVX intrinsics, so it builds only on x86-64."
  need_command g++ g++
  need_command make make
  need_header zmq.h libzmq3-dev
  need_header numa.h libnuma-dev
}

build() {
  create_venv_with_torch
  pip_install 'nvidia-cuda-nvrtc-cu12~=12.9.0' # for emulated CUDA
  pip_install wheel cloudpickle pybind11

  export BYTEPS_WITH_PYTORCH=1 BYTEPS_WITHOUT_TENSORFLOW=1 BYTEPS_WITHOUT_MXNET=1
  export BYTEPS_NCCL_HOME=$PWD/stand-in
  build_stand_in
  unpack_release
  cd "$release"
  patch_build
  patch_for_current_torch
  patch_leak
  patch_spinning_receiver
  build_ps_lite
  pip_install --no-build-isolation --no-deps --no-index .
}

# In the layout of an NCCL installation. BytePS finds cuda_runtime.h there too.
build_stand_in() {
  mkdir -p "$BYTEPS_NCCL_HOME/lib"
  cp -r "$recipe_dir/include" "$BYTEPS_NCCL_HOME"
  g++ -std=c++17 -O2 -fPIC -I"$recipe_dir/include" -c "$recipe_dir/nccl.cc" -o nccl.o
  ar rcs "$BYTEPS_NCCL_HOME/lib/libnccl_static.a" nccl.o
  g++ -std=c++17 -O2 -fPIC -shared -I"$recipe_dir/include" "$recipe_dir/cudart.cc" -o "$env_dir/lib/libcudart_stand_in.so"
  export LDFLAGS="-L$env_dir/lib -Wl,-rpath,$env_dir/lib -Wl,--no-as-needed -lcudart_stand_in"
}

unpack_release() {
  "$env_dir/bin/python" -m pip download --quiet --no-deps --no-build-isolation "${release/-/==}"
  # sed is silent when a pattern is absent, so make sure that these are the sources the patches were written for.
  echo "$release_sha256  $release.tar.gz" | sha256sum --check
  tar --extract --no-same-owner --file "$release.tar.gz"
}

patch_build() {
  # -O1 builds faster, and without -march=native the cached environment also runs on another processor.
  local stock="'-Ofast', '-Wall', '-fopenmp', '-march=native', '-mno-avx512f'"
  local portable="'-O1', '-g0', '-w', '--param=ggc-min-heapsize=1000000', '-fopenmp', '-mavx', '-mf16c'"
  sed -i "s|$stock|$portable|" setup.py
  # setuptools compiles one file at a time; this helper uses every core.
  sed -i 's|^setup($|from pybind11.setup_helpers import ParallelCompile\nParallelCompile().install()\n&|' setup.py
  # Two files read torch's headers, which is slow, so one includes the other.
  sed -i "/'byteps\/torch\/adapter.cc',/d" setup.py
  echo '#include "adapter.cc"' >>byteps/torch/ops.cc
  # Link the system's ZeroMQ, not one that ps-lite would download.
  sed -i "s|3rdparty/ps-lite/deps/lib/libzmq.a|$(gcc -print-file-name=libzmq.so)|" setup.py
  # ps-lite is built without RDMA below, even where its headers are installed.
  sed -i 's|^def has_rdma_header():|&\n    return False|' setup.py
  # Newer standard libraries no longer include <memory> by the way.
  sed -i 's|#include <mutex>|#include <memory>\n&|' byteps/common/communicator.h
}

patch_for_current_torch() {
  # Its headers need C++20.
  sed -i 's|"-std=c++14" if|"-std=c++20" if|' setup.py
  # include_paths lost this argument.
  sed -i 's|include_paths(cuda=True)|include_paths()|' setup.py
  # Its headers define a macro of the same name.
  sed -i 's/\bTORCH_VERSION\b/BPS_TORCH_VERSION/g' setup.py byteps/torch/*.cc
  # The TH library is gone. Only declarations that nothing calls still name it.
  sed -i -e '/#include <TH\/TH.h>/d' -e '/^PUSHPULL_H(/d' byteps/torch/ops.h
}

# ps-lite never frees the first part of a message that it receives, which holds on to ZeroMQ's whole receive buffer.
patch_leak() {
  local van=3rdparty/ps-lite/src/zmq_van.h
  sed -i 's|    recv_bytes += meta_len;|&\n    zmq_msg_close(notification.meta_zmsg);\n    delete notification.meta_zmsg;|' "$van"
  sed -i 's|      recv_buffers_.Push(\*buf_ctx);|&\n      delete buf_ctx;|' "$van"
}

# ps-lite's receiving threads spin while they hold the lock that senders need, which
# starves a machine with few cores. Make them release it and sleep when there is nothing to read.
patch_spinning_receiver() {
  local van=3rdparty/ps-lite/src/zmq_van.h
  local pause='lk.unlock(); std::this_thread::sleep_for(std::chrono::microseconds(100));'
  sed -i '/void CallZmqRecvThread/,/ZMQ_DONTWAIT;/s/std::lock_guard</std::unique_lock</' "$van"
  sed -i "s|errno == EAGAIN) { // ZMQ_DONTWAIT|&\n            $pause|" "$van"
}

build_ps_lite() {
  # make downloads ZeroMQ unless this header exists, and setup.py runs make again unless deps/lib does.
  mkdir -p 3rdparty/ps-lite/deps/{include,lib}
  echo '#include_next <zmq.h>' >3rdparty/ps-lite/deps/include/zmq.h
  make -C 3rdparty/ps-lite -j"$(nproc)" ps ADD_CFLAGS="-O1 -g0 -w" WGET=false
}
