# Build tools, and the Python that runs the demo.
channels: [conda-forge, nodefaults]
dependencies:
  - cmake >=3.28,<5
  - ninja >=1.11,<2
  - ccache >=4.10,<5
  - gtest >=1.15,<2
  - python 3.13.*
  - nanobind >=2.9,<3
  - numpy >=2,<3
  - pip
  - pip:
      - onnx>=1.20,<2
      - scikit-learn>=1.5,<2
