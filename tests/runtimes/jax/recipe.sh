# JAX for the CPU, with Flax. There is no torch here, so an adapter that needed it would fail.

system() {
  :
}

build() {
  create_venv
  pip_install jax==0.10.2 jaxlib==0.10.2 flax==0.12.8
}
