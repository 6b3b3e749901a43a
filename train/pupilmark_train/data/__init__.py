"""Training data: image storage, augmentation and label refinement."""
