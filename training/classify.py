"""Fine-tune a float classifier for the device, and export it.

    python training/classify.py model.py:build DATA --checkpoint float.pt --input-shape 3x224x224 --out out/run

DATA holds train/<class>/<picture> and val/<class>/<picture>. Classes are numbered in the order of their names.
For several GPUs, replace `python` with `torchrun --nproc-per-node N`.
"""

from finetune import Task, main
from folders import ClassFolders
from options import parse
from torch import Tensor


def accuracy(correct: Tensor, predicted: Tensor, labelled: Tensor) -> Tensor:
    return correct.sum() / labelled.sum()


if __name__ == "__main__":
    raise SystemExit(main(Task(ClassFolders, ("N", "classes"), "accuracy", accuracy), parse(__doc__)))
