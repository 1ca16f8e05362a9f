"""Hands over to the native command that the package carries."""

import os
import sys
from pathlib import Path


def main() -> None:
    command = Path(__file__).parent / "bin" / "onnxtrain"
    os.execv(command, ["onnxtrain", *sys.argv[1:]])


if __name__ == "__main__":
    main()
