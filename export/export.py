"""Export a model to ONNX and TIDL binaries. The same as `qemu-tidl export`; see `--help`.

python export/export.py model.py:build --checkpoint weights.pt --input-shape 3x224x224 --data images --out out
"""

import sys

from qemu_tidl.cli import main

if __name__ == "__main__":
    sys.argv.insert(1, "export")
    main()
