"""The training loop, with its optimizer, data loader, checkpoints and distributed execution."""
