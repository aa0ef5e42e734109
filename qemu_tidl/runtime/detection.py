"""SSD's DetectionOutput layer, by Caffe's rules. TI's picture confirms its boxes to the pixel, not to the bit."""

from collections.abc import Iterator

import numpy as np

from qemu_tidl.errors import TidlError
from qemu_tidl.graph.ops import Detection

_CENTRE_SIZE = 2
_HEAD_FIELDS = 12  # priors per cell, map size (2), image size (2), step (2), offset, variances (4)
_REIMPORT = "Import the model again, and use the net and parameter files of the same import."


def detect(op: Detection, priors: np.ndarray, locations: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Return `keep_top_k` rows of (image id, label, score, xmin, ymin, xmax, ymax), best first.

    The inputs hold real values, head after head, each in C, H, W order; `scores` are logits.
    Corners are fractions of the image and are not clipped. Unused rows have image id -1.
    """
    if op.code_type != _CENTRE_SIZE or not op.share_location or min(op.classes, op.top_k, op.keep_top_k) < 1:
        raise TidlError(
            f"Unsupported DetectionOutput settings: {op}. Import the model with code_type CENTER_SIZE, "
            "share_location true, and positive num_classes, top_k and keep_top_k."
        )
    count = locations.size // 4
    if (locations.size, scores.size) != (4 * count, op.classes * count):
        raise TidlError(
            f"DetectionOutput needs 4 locations and {op.classes} scores per box, "
            f"but its inputs hold {locations.size} and {scores.size} values. {_REIMPORT}"
        )
    head_boxes, head_logits, start = [], [], 0
    for head, grid in _heads(priors, count):
        stop = start + grid[0] * grid[1] * grid[2]
        offsets = _per_prior(locations.ravel()[4 * start : 4 * stop], grid)
        head_boxes.append(_decode(head, offsets, op.variance_encoded).reshape(-1, 4))
        logits = _per_prior(scores.ravel()[op.classes * start : op.classes * stop], grid)
        head_logits.append(logits.reshape(-1, op.classes))
        start = stop
    boxes, logits = np.concatenate(head_boxes), np.concatenate(head_logits)
    odds = np.exp(logits - logits.max(axis=1, keepdims=True))
    found = [
        (0, label, confidence[index], *boxes[index])
        for label, confidence in enumerate((odds / odds.sum(axis=1, keepdims=True)).T)
        if label != op.background
        for index in _survivors(op, boxes, confidence)
    ]
    best = sorted(found, key=lambda row: -row[2])[: op.keep_top_k]
    return np.array(best + [(-1, 0, 0, 0, 0, 0, 0)] * (op.keep_top_k - len(best)), np.float32)


def _heads(priors: np.ndarray, count: int) -> Iterator[tuple[np.ndarray, tuple[int, int, int]]]:
    """Yield each head's record and its (priors per cell, height, width), checked against `count` boxes."""
    rest, heads, unclaimed = priors[1:], 0, count
    while rest.size > _HEAD_FIELDS and np.isfinite(rest).all() and (rest[:5] >= 1).all():
        per_cell, width, height = map(int, rest[:3])
        end, size = _HEAD_FIELDS + 2 * per_cell, per_cell * height * width
        if end > rest.size or size > unclaimed:
            break
        yield rest[:end].astype(np.float64), (per_cell, height, width)
        rest, heads, unclaimed = rest[end:], heads + 1, unclaimed - size
    if rest.size or unclaimed or not heads or heads != priors[0]:
        raise TidlError(f"DetectionOutput's priors do not describe the {count} boxes of its inputs. {_REIMPORT}")


def _per_prior(values: np.ndarray, grid: tuple[int, int, int]) -> np.ndarray:
    """Reorder one head to [H, W, prior, value]: the Permute that the importer merged away."""
    per_cell, height, width = grid
    return values.astype(np.float64).reshape(per_cell, -1, height, width).transpose(2, 3, 0, 1)


def _decode(head: np.ndarray, offsets: np.ndarray, variance_encoded: bool) -> np.ndarray:
    image, step, cell_offset, variances = head[3:5], head[5:7], head[7], head[8:_HEAD_FIELDS]
    prior_sizes = head[_HEAD_FIELDS:].reshape(-1, 2)
    if not variance_encoded:
        offsets = offsets * variances
    rows, columns = np.indices(offsets.shape[:3])[:2]
    centres = (np.stack([columns, rows], axis=-1) + cell_offset) * step + offsets[..., :2] * prior_sizes
    half_sizes = np.exp(offsets[..., 2:]) * prior_sizes / 2
    return np.concatenate([(centres - half_sizes) / image, (centres + half_sizes) / image], axis=-1)


def _survivors(op: Detection, boxes: np.ndarray, confidence: np.ndarray) -> list[int]:
    """Greedy non-maximum suppression within one class; on a tie the earlier prior wins."""
    ranked = np.argsort(-confidence, kind="stable")[: op.top_k]
    kept: list[int] = []
    threshold = op.nms_threshold
    for index in ranked[confidence[ranked] > op.confidence_threshold]:
        box, others = boxes[index], boxes[kept]
        overlap = (np.minimum(box[2:], others[:, 2:]) - np.maximum(box[:2], others[:, :2])).clip(0).prod(axis=1)
        union = (box[2:] - box[:2]).prod() + (others[:, 2:] - others[:, :2]).prod(axis=1) - overlap
        if (overlap <= threshold * union).all():
            kept.append(int(index))
            if op.eta < 1 and threshold > 0.5:  # Caffe's adaptive threshold
                threshold *= op.eta
    return kept
