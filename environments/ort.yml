# For tests and benchmarks: the last release of ONNX Runtime Training, which ends at Python 3.11.
channels: [conda-forge, nodefaults]
dependencies:
  - python 3.11.*
  - pip
  - pip:
      - onnxruntime-training-cpu==1.19.2
      - onnx==1.16.2  # Later ones write an IR version that it cannot read.
      - numpy>=1.26,<2
