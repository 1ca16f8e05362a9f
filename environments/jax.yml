# A peer of the benchmark. Only `./dev bench` installs it.
channels: [conda-forge, nodefaults]
dependencies:
  - python 3.13.*
  - pip
  - pip:
      - jax>=0.10,<0.11
