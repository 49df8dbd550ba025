"""Images and clips: datasets, models, augmentation, segmentation and re-identification."""
