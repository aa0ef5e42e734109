"""Fine-tune a float segmentation network for the device, and export it.

    python training/segment.py model.py:build DATA --checkpoint float.pt --input-shape 3x512x1024 --out out/run

DATA holds train/images/<name>.jpg with train/masks/<name>.png, and the same under val. A mask has one class
number per pixel, or 255 for none. For several GPUs, replace `python` with `torchrun --nproc-per-node N`.
"""

from finetune import Task, main
from folders import MaskFolders
from options import parse
from torch import Tensor


def mean_iou(correct: Tensor, predicted: Tensor, labelled: Tensor) -> Tensor:
    """Over the classes that occur."""
    return (correct / (predicted + labelled - correct)).nanmean()


if __name__ == "__main__":
    raise SystemExit(main(Task(MaskFolders, ("N", "classes", "H", "W"), "mean IoU", mean_iou), parse(__doc__)))
