"""Post-processing as a careful app would write it in NumPy and OpenCV.

Priors are made once. No tensor is copied or activated whole: logits are compared with the
threshold's logit, and only the rows that pass are decoded.
"""

import math

import cv2
import numpy as np

from onnxpost.heads import Head
from onnxpost.reference.decode import prior_levels
from onnxpost.spec.head import FACTORS
from onnxpost.spec.options import Options


def sigmoid(x: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-x))


def softmax(x: np.ndarray) -> np.ndarray:
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


class ByHand:
    def __init__(self, head: Head, options: Options, size: tuple[int, int]) -> None:
        self.head, self.options = head, options
        self.extent = np.float32(size[::-1] * 2)
        self.tables = [(t.axes, head.row_width(t), head.spans(t)) for t in head.tensors]
        self.column, self.coded, self.foreground = head.deciding_column, head.coded, head.foreground
        self.deciding = next(i for i, t in enumerate(head.tensors) if self.column in t.columns)
        self.span = span = self.tables[self.deciding][2][self.column]
        if self.column == "classes":
            self.span = slice(span.start + self.foreground.start, span.start + self.foreground.stop)
        floor = options.score ** (1 + head.square_root)
        self.floor = floor if head.activation == "none" else math.log(floor / (1 - floor))
        self.squash = sigmoid if head.activation == "sigmoid" else lambda x: x
        if head.coded:
            levels = prior_levels(head, size)
            self.priors, self.ends = np.concatenate(levels), np.cumsum([*map(len, levels)])
        self.bins, self.weights = np.arange(head.bins, dtype=np.float32), np.float32(head.weights)

    def __call__(self, tensors: list[np.ndarray]) -> tuple[int, list[np.ndarray]]:
        """The count, and boxes, scores, labels and any keypoints, padded to max-det rows."""
        found, padded = self._detections(tensors), []
        for values in found:
            padded.append(np.zeros((self.options.max_det, *values.shape[1:]), values.dtype))
            padded[-1][: len(values)] = values
        return len(found[0]), padded

    def _detections(self, tensors: list[np.ndarray]) -> tuple[np.ndarray, ...]:
        anchors, columns = self._survivors(tensors)
        if not len(anchors):
            return (anchors,)
        rows, labels, scores = self._candidates(anchors, columns)
        priors = self.priors[anchors[rows]] if self.coded else None
        boxes, options = self._boxes(columns["box"][rows], priors), self.options
        if options.nms == "none":
            kept = np.argsort(-scores)[: options.max_det]
        else:
            rectangles = boxes.copy()
            rectangles[:, 2:] -= boxes[:, :2]
            kept = cv2.dnn.NMSBoxesBatched(rectangles, scores, labels, 0, options.iou)
            kept = np.asarray(kept, int)[: options.max_det]
        result = boxes[kept], scores[kept], labels[kept]
        if not self.head.keypoints:
            return result
        points = columns["keypoints"][rows[kept]].reshape(-1, *self.head.keypoints)
        if priors is not None:
            own = priors[kept]
            points = own[:, :1] + points * self.head.keypoint_gain * own[:, 1:2]
        return *result, points

    def _survivors(self, tensors: list[np.ndarray]) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        count, first, anchors = len(self.tables), 0, []
        parts: list[list[np.ndarray]] = [[] for _ in self.tables]
        for start in range(0, len(tensors), count):
            # Views [anchors of a cell, cells, width].
            tables = [
                tensor.reshape(1, -1, width)
                if axes[-1] == "C"
                else tensor.reshape(tensor.shape[1] // width, width, -1).swapaxes(1, 2)
                for tensor, (axes, width, _) in zip(tensors[start:], self.tables, strict=False)
            ]
            table = tables[self.deciding]
            single = self.span.stop - self.span.start == 1
            best = table[..., self.span.start] if single else table[..., self.span].max(-1)
            if self.head.activation == "softmax":
                best = best - table[..., 0 if self.head.background == "first" else -1]
            if len(passed := np.flatnonzero(best > self.floor)):
                where = divmod(passed, best.shape[1]) if len(best) > 1 else (0, passed)
                anchors.append(passed + first)
                for part, table in zip(parts, tables, strict=True):
                    part.append(table[where])
            first += best.size
        if not anchors:
            return np.zeros(0, int), {}
        joined = [part[0] if len(part) == 1 else np.concatenate(part) for part in [*parts, anchors]]
        return joined.pop(), {
            name: rows[:, span]
            for rows, (_, _, spans) in zip(joined, self.tables, strict=True)
            for name, span in spans.items()
        }

    def _candidates(self, anchors: np.ndarray, columns: dict) -> tuple[np.ndarray, ...]:
        head, options = self.head, self.options
        if "label" in columns:
            return np.arange(len(anchors)), columns["label"][:, 0], columns["score"][:, 0]
        activate = softmax if head.activation == "softmax" else self.squash
        scores = activate(columns["classes"])[:, self.foreground]
        for factor in FACTORS:
            if factor in columns:
                scores = scores * self.squash(columns[factor])
        if head.square_root:
            scores = np.sqrt(scores)
        if options.multi_label:
            rows, labels = np.nonzero(scores > options.score)
        else:
            rows = np.flatnonzero(scores.max(1) > options.score)
            labels = scores.argmax(1)[rows]
        scores = scores[rows, labels]
        if options.top_k and len(rows) > options.top_k:
            by_class = options.top_k_per == "class"
            groups = labels if by_class else np.searchsorted(self.ends, anchors[rows], "right")
            order = np.lexsort((-scores, groups))
            ranks = np.arange(len(order)) - np.searchsorted(groups[order], groups[order])
            rows, labels, scores = (x[order[ranks < options.top_k]] for x in (rows, labels, scores))
        return rows, (labels + self.foreground.start).astype(np.int32), scores

    def _boxes(self, codes: np.ndarray, priors: np.ndarray | None) -> np.ndarray:
        head = self.head
        if head.box == "xyxy":
            boxes = codes
        elif head.box == "distances":
            if head.bins > 1:
                codes = softmax(codes.reshape(-1, 4, head.bins)) @ self.bins
            centre, size = priors[:, 0], priors[:, 1]
            boxes = np.concatenate([centre - codes[:, :2] * size, centre + codes[:, 2:] * size], 1)
        else:
            if head.box == "cxcywh":
                centre, size = codes[:, :2], codes[:, 2:]
            elif head.box == "deltas":
                codes = codes / self.weights
                centre = priors[:, 0] + codes[:, :2] * priors[:, 1]
                size = np.exp(codes[:, 2:]) * priors[:, 1]
            else:
                codes = 2 * self.squash(codes)
                centre = priors[:, 0] + (codes[:, :2] - 1) * priors[:, 2]
                size = codes[:, 2:] ** 2 * priors[:, 1]
            half = size / 2
            boxes = np.concatenate([centre - half, centre + half], 1)
        if head.normalised:
            boxes = boxes * self.extent
        return boxes.clip(0, self.extent) if head.clip else boxes
