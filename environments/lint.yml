# Formatters and linters. Their verdicts change between major versions, hence the narrow ranges.
channels: [conda-forge, nodefaults]
dependencies:
  - clang-format 22.*
  - clang-tools 22.*
  - clang 22.*  # For the headers that clang-tidy needs.
  - python 3.13.*
  - numpy >=2,<3
  - pip
  - pip:
      - ruff>=0.14,<0.17
      - mypy>=1.18,<3
