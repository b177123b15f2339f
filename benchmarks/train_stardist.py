"""Trains a StarDist on the shipped model's training cases, with 2D_versatile_he's architecture.

python -m benchmarks.train_stardist MANIFEST OUT [STEPS]
"""

import sys
from pathlib import Path

import cv2
import numpy as np

from lymph_dicom.segmentation.stardist import StarDist, normalize_intensities
from lymph_dicom.training.manifest import split_by_case
from lymph_dicom.training.segmentation.dataset import COLUMNS, read_labeled_image
from lymph_dicom.training.segmentation.train import VALIDATION_FRACTION
from lymph_dicom.utils.manifest import read_manifest

EPOCHS = 4


def read_rescaled_image(row):
    labeled_image = read_labeled_image(row)
    size = [round(side * labeled_image.mpp / StarDist.mpp) for side in labeled_image.labels.shape[::-1]]
    labels = cv2.resize(labeled_image.labels, size, interpolation=cv2.INTER_NEAREST_EXACT)
    return normalize_intensities(cv2.resize(labeled_image.pixels, size, interpolation=cv2.INTER_AREA)), labels


def augment_pair(pixels, labels):
    turns, mirror = np.random.randint(4), np.random.choice([-1, 1])
    pixels, labels = (np.rot90(array, turns)[::mirror] for array in (pixels, labels))
    return pixels * np.random.uniform(0.8, 1.2, 3) + np.random.uniform(-0.1, 0.1, 3), labels


def transpose_pairs(pairs):
    return [list(column) for column in zip(*pairs, strict=True)]


def train_stardist(manifest, output_directory, steps):
    import keras
    from stardist.models import Config2D, StarDist2D

    keras.utils.set_random_seed(0)
    training, validation = split_by_case(read_manifest(manifest, COLUMNS), VALIDATION_FRACTION, seed=0)
    images = [read_rescaled_image(row) for row in training]
    # StarDist draws images evenly. Repeats give the nucleus-rich ones their share, as our own training does.
    images = [image for image in images for _ in range(1 + image[1].max() // 50)]
    validation_data = transpose_pairs(
        [array[:384, :384] for array in read_rescaled_image(row)] for row in validation[::-4]
    )
    config = Config2D(
        n_rays=32,
        grid=(2, 2),
        n_channel_in=3,
        train_patch_size=(128, 128),
        train_batch_size=4,
        train_learning_rate=1e-3,
        train_tensorboard=False,
    )
    model = StarDist2D(config, name=output_directory.name, basedir=output_directory.parent)
    model.train(
        *transpose_pairs(images),
        validation_data,
        augmenter=augment_pair,
        epochs=EPOCHS,
        steps_per_epoch=steps // EPOCHS,
    )
    model.optimize_thresholds(*validation_data, nms_threshs=[0.3], iou_threshs=[0.5])


if __name__ == "__main__":
    train_stardist(Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]) if sys.argv[3:] else 3000)
